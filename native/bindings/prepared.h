// A collective whose arguments have been checked and whose plan has been found. It can then run any
// number of times, on any thread, without Python.
#pragma once

#include "bindings/communicator.h"

namespace plait {

class Prepared {
 public:
  // `model` is of the same call on stand-ins for the arrays.
  Prepared(nb::handle self, Engine& engine, const Request& model)
      : communicator(nb::borrow(self)),
        engine(engine),
        output_bytes(model.output.bytes),
        input_bytes_(model.input.bytes),
        call_(model.call),
        blocks_(model.blocks),
        kernel_(model.kernel),
        codec_(model.codec) {}

  // Issues the call on two flat arrays, and works on it for no longer than a spin.
  void start(Request& request, std::byte* input, std::byte* output) const {
    request.call = call_;
    request.input.assign_flat(input, input_bytes_);
    request.output.assign_flat(output, output_bytes);
    request.blocks = blocks_;
    request.kernel = kernel_;
    request.codec = codec_;
    request.wanted = true;
    request.waiters = 1;
    engine.run_briefly(request);
  }

  const nb::object communicator;  // Owns the engine and the plan.
  Engine& engine;
  const std::uint64_t output_bytes;

 private:
  const std::uint64_t input_bytes_;
  const Call call_;
  const Blocks blocks_;
  const Kernel kernel_;
  const Codec* const codec_;
};

}  // namespace plait
