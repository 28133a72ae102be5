// Destinations and TLS, which start-up uses from Python and then hands to the engine.
#pragma once

#include "bindings/python.h"
#include "transport/tcp/connector.h"

namespace plait {

void define_tcp(nb::module_&);

Token read_token(nb::handle bytes);

// From a TcpSetup of plait/bootstrap/transports/tcp.py, or None.
TcpSetup read_tcp_setup(nb::handle);

// Python's object is of no more use afterwards. None gives null.
std::unique_ptr<Tls> take_tls(nb::handle);

}  // namespace plait
