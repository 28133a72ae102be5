#include "bindings/control.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace plait {

namespace {

using Self = nb::pointer_and_handle<Communicator>;

constexpr const char* kEndings[] = {"", "closed", "reset", "unreached"};

template <typename Body>
void with_control(const Self& self, Body body) {
  if (!self.p->engine(self.h).with_control(body)) {
    Communicator::raise_failure(self.h, {.kind = Failure::Kind::closed});
  }
}

void define_rank_status(nb::module_& module) {
  nb::class_<RankStatus> type(module, "RankStatus");
  type.def(nb::init<>())
      .def_ro("pid", &RankStatus::pid)
      .def_ro("issued", &RankStatus::issued)
      .def_ro("finished", &RankStatus::finished)
      .def_ro("blockers", &RankStatus::blockers)
      .def_ro("waited", &RankStatus::waited)
      .def_ro("warned", &RankStatus::warned)
      .def_ro("unanswered", &RankStatus::unanswered)
      .def_prop_ro("left", [](const RankStatus& at) { return at.left != 0; });
  const std::pair<const char*, std::string RankStatus::*> texts[] = {
      {"host", &RankStatus::host},
      {"last", &RankStatus::last},
      {"failure", &RankStatus::failure},
      {"waiting", &RankStatus::waiting},
      {"elsewhere", &RankStatus::elsewhere}};
  for (const auto& [name, member] : texts) {
    type.def_prop_ro(name, [text = member](const RankStatus& at) { return lenient(at.*text); });
  }
}

// None for bytes that are no overview of so many ranks.
nb::object read_overview(nb::bytes answer, int ranks) {
  std::string bytes(answer.c_str(), answer.size());
  std::optional<Frame> frame;
  try {
    frame = decode(bytes, ranks);
  } catch (const std::runtime_error&) {
  }
  const Overview* overview = frame ? std::get_if<Overview>(&*frame) : nullptr;
  if (!overview || std::ssize(overview->statuses) != ranks) return nb::none();
  nb::list history;
  for (const std::string& call : overview->history) history.append(lenient(call));
  return nb::make_tuple(lenient(overview->name), history, overview->statuses);
}

// The endings are read first, so that no rank seems to have left before its last control message.
nb::tuple listen(Self self) {
  PeerStates states;
  std::vector<std::pair<int, ControlMessage>> taken;
  with_control(self, [&](Control& control) {
    control.reach_all();
    control.beat(0);
    states = control.peer_states();
    taken = control.take_messages();
  });
  nb::list messages, silent;
  nb::dict endings;
  for (const auto& [peer, message] : taken) {
    messages.append(nb::make_tuple(peer, nb::bytes(message.text.data(), message.text.size())));
  }
  for (int peer = 0; peer < std::ssize(states.peers); ++peer) {
    const PeerState& its = states.peers[peer];
    if (its.silent) silent.append(peer);
    if (its.has_left()) endings[nb::int_(peer)] = kEndings[static_cast<int>(its.ending)];
  }
  return nb::make_tuple(messages, endings, silent);
}

}  // namespace

nb::str lenient(const std::string& text) {
  return nb::steal<nb::str>(
      checked(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace")).release());
}

void define_control(nb::module_& module, nb::class_<Communicator>& type) {
  define_rank_status(module);
  module.def("read_overview", read_overview);
  type.def("_listen", listen)
      .def("_post",
           [](Self self, nb::bytes text) {
             with_control(self, [&](Control& on) { on.post({{text.c_str(), text.size()}}); });
           })
      .def("_probe",
           [](Self self, bool everyone) {
             with_control(self, [&](Control& control) {
               if (everyone) control.reach_all();
               control.probe(0);
             });
           })
      .def("_statuses",
           [](Self self) {
             std::vector<RankStatus> statuses;
             with_control(self, [&](Control& control) { statuses = control.statuses(); });
             return statuses;
           })
      .def("_report_cause", [](Self self, std::vector<int> ranks, std::string detail, bool silent) {
        self.p->engine(self.h).with_control([&](Control& control) {
          control.report_cause({std::move(ranks), std::move(detail), silent});
        });
      });
}

}  // namespace plait
