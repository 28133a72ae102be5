"""After the rendezvous: choose and set up a transport for each pair of ranks."""
