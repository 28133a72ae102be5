#include "bindings/control.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace plait {

namespace {

constexpr const char* kEndings[] = {"", "closed", "reset", "unreached"};

struct ControlPlane : Facet {
  using Facet::Facet;

  template <typename Body>
  void with_control(Body body) const {
    if (!(*this)->engine().with_control(body))
      (*this)->raise_failure({.kind = Failure::Kind::closed});
  }
};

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

std::optional<Frame> read_answer(nb::bytes answer, int ranks) try {
  std::string bytes(answer.c_str(), answer.size());
  return decode(bytes, ranks);
} catch (const std::runtime_error&) {
  return std::nullopt;
}

// Empty for bytes that are no listing.
nb::list read_listing(nb::bytes answer) {
  const std::optional<Frame> frame = read_answer(answer, 0);
  nb::list entries;
  if (const Listing* listing = frame ? std::get_if<Listing>(&*frame) : nullptr) {
    for (const ListingEntry& entry : listing->entries) {
      entries.append(nb::make_tuple(entry.context, entry.size, entry.first_process,
                                    entry.first_context, entry.processes, entry.ranks));
    }
  }
  return entries;
}

// None for bytes that are no overview of so many ranks.
nb::object read_overview(nb::bytes answer, int ranks) {
  const std::optional<Frame> frame = read_answer(answer, ranks);
  const Overview* overview = frame ? std::get_if<Overview>(&*frame) : nullptr;
  if (!overview || std::ssize(overview->statuses) != ranks) return nb::none();
  nb::list history;
  for (const std::string& call : overview->history) history.append(lenient(call));
  return nb::make_tuple(lenient(overview->name), history, overview->statuses);
}

// The endings are read first, so that no rank seems to have left before its last control message.
nb::tuple listen(const ControlPlane& plane) {
  PeerStates states;
  std::vector<std::pair<int, ControlMessage>> taken;
  plane.with_control([&](Control& control) {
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

void post(const ControlPlane& plane, nb::bytes text) {
  plane.with_control([&](Control& control) { control.post({{text.c_str(), text.size()}}); });
}

void probe(const ControlPlane& plane, bool everyone) {
  plane.with_control([&](Control& control) {
    if (everyone) control.reach_all();
    control.probe(0);
  });
}

std::vector<RankStatus> statuses(const ControlPlane& plane) {
  std::vector<RankStatus> found;
  plane.with_control([&](Control& control) { found = control.statuses(); });
  return found;
}

// A closed communicator has nobody to tell.
void report_cause(const ControlPlane& plane, std::vector<int> ranks, std::string detail,
                  bool silent) {
  plane->engine().with_control([&](Control& control) {
    control.report_cause({std::move(ranks), std::move(detail), silent});
  });
}

void revoke(const ControlPlane& plane) {
  plane->abort("it called shrink()", Request::Kind::revoke);
}

}  // namespace

nb::str lenient(const std::string& text) {
  return nb::steal<nb::str>(
      checked(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace")).release());
}

void define_control(nb::module_& module) {
  define_rank_status(module);
  module.def("read_listing", read_listing);
  module.def("read_overview", read_overview);
  nb::class_<ControlPlane>(module, "ControlPlane")
      .def(nb::init<Self>())
      .def("listen", listen)
      .def("post", post)
      .def("probe", probe)
      .def("statuses", statuses)
      .def("report_cause", report_cause)
      .def("revoke", revoke);
}

}  // namespace plait
