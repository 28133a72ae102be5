"""The Torchcomms back end named "plait"."""
