"""Start-up: how the ranks of a job find each other, and connect.

`selection` reads what the `launchers` say, and picks a `rendezvous` round rank 0, which admits the
ranks that pass `auth`. Over that, `transports` sets up the connections that the engine will use.
"""
