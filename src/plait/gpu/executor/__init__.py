"""A communicator's calls on arrays that are on a GPU. The first of those imports this."""
