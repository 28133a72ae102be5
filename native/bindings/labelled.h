// Collectives on Plait's own bytes, such as a scalar's or a pickle's. Errors show them by a label.
#pragma once

#include "bindings/communicator.h"

namespace plait {

// As in "reduce(scalar, sum, root 2)". A negative operator or root is left out.
const Name& label_of(const Name& method, bool is_scalar, int op, int root);

// For a request whose arrays and blocks are filled in.
inline void plan_labelled(Communicator& communicator, Request& request, const PlanKey& key,
                          const Name& label) {
  Call& call = request.call;
  call.name = &label;
  call.plan = &communicator.plans.find(communicator, key, request.blocks.longest);
  call.digest = mix(mix(label.digest + call.plan->digest, call.counts), request.blocks.longest);
}

}  // namespace plait
