#include "bindings/gpu.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace plait {

namespace {

// _native.pyi says what the fields mean.
struct GpuCall {
  std::uint64_t issue(std::uint64_t plan_digest) {
    Communicator& owner = Communicator::of(communicator);
    owner.raise_if_failed();
    Call record = call;
    record.digest = mix(call.digest, plan_digest);
    numbered = true;
    owner.gpu_calls = mix(owner.gpu_calls, record.digest);
    return owner.engine().note(record);
  }

  nb::object communicator;
  Call call;
  PlanKey key;
  Blocks blocks;
  nb::object algorithm, x, out, result, convert, routing, spans;
  const ElementType* type;
  int device;
  bool async, numbered = false;
};

std::string place_of(const View& view) {
  return view.gpu < 0 ? "in the CPU's memory" : "on GPU " + std::to_string(view.gpu);
}

template <typename Visit>
void each_array(const Operation& operation, Visit visit) {
  for (const View* view : {&operation.x, &operation.out}) {
    if (view->type) visit(*view);
  }
  for (const std::vector<View>& list : operation.lists) std::ranges::for_each(list, visit);
}

nb::object side_of(const Operation& operation, unsigned side) {
  if (!operation.lists[side].empty()) {
    nb::list arrays;
    for (const View& view : operation.lists[side]) arrays.append(view.object);
    return arrays;
  }
  const View& view = side ? operation.out : operation.x;
  return view.object ? view.object : nb::none();
}

nb::object spans_of(const Operation& operation) {
  const Array &input = operation.request.input, &output = operation.request.output;
  bool plain = input.flat && output.flat;
  each_array(operation, [&](const View& view) { plain &= view.is_tensor; });
  if (!plain || !operation.lists[0].empty() || !operation.lists[1].empty()) return nb::none();
  return nb::make_tuple(reinterpret_cast<std::uintptr_t>(input.data), input.bytes,
                        reinterpret_cast<std::uintptr_t>(output.data), output.bytes);
}

nb::object routing_of(const Operation& operation) {
  if (!operation.request.routing) return nb::none();
  const std::vector<View>& integers = operation.integers;
  return nb::make_tuple(integers[0].object, integers[1].object,
                        integers.size() > 2 ? integers[2].object : nb::none());
}

}  // namespace

bool is_on_gpu(const Operation& operation) {
  const View* first = nullptr;
  const auto compare = [&](const View& view) {
    if (!first) first = &view;
    if (view.gpu == first->gpu) return;
    raise(PyExc_TypeError, "the arrays of a call must be in one place, but one is " +
                               place_of(*first) + " and another " + place_of(view));
  };
  each_array(operation, compare);
  // Counts and indices may also be copied to the GPU.
  for (const View& view : operation.integers) {
    if (view.gpu >= 0) compare(view);
  }
  return first && first->gpu >= 0;
}

nb::object call_on_gpu(nb::handle self, Operation& operation, const PlanKey& key, bool async,
                       bool& numbered) {
  const View* any = nullptr;
  each_array(operation, [&](const View& view) { any = &view; });
  auto* call = new GpuCall{nb::borrow(self),
                           operation.request.call,
                           key,
                           std::move(operation.request.blocks),
                           key.algorithm ? nb::borrow(key.algorithm) : nb::none(),
                           side_of(operation, 0),
                           side_of(operation, 1),
                           operation.result,
                           operation.convert ? operation.convert : nb::none(),
                           routing_of(operation),
                           spans_of(operation),
                           any->type,
                           any->gpu,
                           async};
  const nb::object handle = nb::cast(call, nb::rv_policy::take_ownership);
  try {
    const nb::object result =
        call_python(Communicator::of(self).callbacks.gpu_collective, self, handle);
    numbered = call->numbered;
    return result;
  } catch (...) {
    numbered = call->numbered;
    throw;
  }
}

void define_gpu(nb::module_& module) {
  module.attr("ROUTING_ERRORS") = std::vector<std::string>(kErrorTexts, std::end(kErrorTexts));
  using Of = const GpuCall&;
  nb::class_<GpuCall>(module, "GpuCall")
      .def("issue", &GpuCall::issue)
      .def_ro("algorithm", &GpuCall::algorithm)
      .def_ro("x", &GpuCall::x)
      .def_ro("out", &GpuCall::out)
      .def_ro("result", &GpuCall::result)
      .def_ro("convert", &GpuCall::convert)
      .def_ro("routing", &GpuCall::routing)
      .def_ro("spans", &GpuCall::spans)
      .def_ro("device", &GpuCall::device)
      .def_ro("async_op", &GpuCall::async)
      .def_prop_ro("digest", [](Of self) { return self.call.digest; })
      .def_prop_ro("name", [](Of self) { return self.call.name->text; })
      .def_prop_ro("text",
                   [](Of self) {
                     const std::string text = describe(self.call);
                     return text.substr(0, text.find('\t'));
                   })
      .def_prop_ro("op",
                   [](Of self) { return self.call.op < 0 ? "" : kOperatorNames[self.call.op]; })
      .def_prop_ro("type", [](Of self) { return self.type->name.text; })
      .def_prop_ro("element_bytes", [](Of self) { return self.type->bytes; })
      .def_prop_ro("collective", [](Of self) { return name_of(self.key.collective); })
      .def_prop_ro("root", [](Of self) { return self.key.root; })
      .def_prop_ro("plan_key", [](Of self) { return arguments_of(self.key, self.algorithm); })
      .def_prop_ro("longest", [](Of self) { return self.blocks.longest; })
      .def_prop_ro("lengths", [](Of self) {
        std::vector<std::vector<std::uint64_t>> lengths(self.blocks.uneven() ? 2 : 0);
        for (std::size_t side = 0; side < lengths.size(); ++side) {
          for (const auto& extent : self.blocks.extents[side]) {
            lengths[side].push_back(extent.length);
          }
        }
        return lengths;
      });
  module.def("watch_kernels",
             [](Communicator& communicator, nb::object memory, std::uintptr_t address) {
               communicator.watch(std::move(memory), *reinterpret_cast<KernelStatus*>(address));
             });
}

}  // namespace plait
