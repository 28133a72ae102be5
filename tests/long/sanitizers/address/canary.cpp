// Undefined behaviour inside plait._native, to show that it would be reported.

extern "C" [[gnu::visibility("default")]] int plait_canary_increment(int value) {
  return value + 1;
}
