// The end of the process. plait/runtime/lifetime.py has the steps that come before this.
//
// Python code can run until the interpreter has ended, so communicators stay open until then. All
// here needs the GIL, or an interpreter that has ended.
#pragma once

#include <string>

#include "bindings/communicator.h"

namespace plait {

void finish_at_exit(Communicator&);
void forget_at_exit(Communicator&);

// Prints a failure that there is no caller to raise to, and turns an exit status of 0 into 1.
void report_failure(int rank, const std::string& text);

// Whether another thread is ending the program, which will never learn of this one's errors.
bool is_left_behind();

// Whether this thread, besides, should stop waiting for asynchronous calls.
bool is_dismissed();

// Whether the program's last thread has nothing left to do but finalise objects.
bool is_finalizing();

// For a tensor's method that lets go of the GIL. PyTorch takes it back in a destructor, so Python
// would abort the process if it ended a daemon thread there. The end of the program waits for such
// calls to return, and a thread that comes later stops before its call.
nb::object call_pytorch(nb::handle tensor, nb::handle method);

// Whether this thread waits for Plait's own ends, so that its errors never reach the program.
bool hides_errors();

// A count that changes with every call on any of this process's communicators.
std::uint64_t calls_in_process();

// Found ahead, since a finaliser cannot import. These references are never given up.
inline nb::handle plait_error, routing_error;

void define_exit(nb::module_&);

}  // namespace plait
