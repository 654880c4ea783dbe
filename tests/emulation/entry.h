// Follows the kernel's source in its library. EMULATED_KERNEL names the function.

template <class Arguments>
constexpr emulation::Entry emulated_entry_of(void (*)(Arguments)) {
    auto call = [](const void* bytes) { EMULATED_KERNEL(*(const Arguments*)bytes); };
    return {call, emulated_most_threads, sizeof(Arguments)};
}

extern "C" {

__attribute__((visibility("default")))
extern const emulation::Entry emulated_entry = emulated_entry_of(EMULATED_KERNEL);

// The compiler's undefined-behaviour checks call these. Each is given a record that starts with
// the place in the source. Having our own turns a finding into a failed launch, not a dead process.

void __ubsan_handle_type_mismatch_v1(void* place, void* address) {
    emulation::fail(*(emulation::Site*)place, "misaligned access at %p", address);
}

void __ubsan_handle_out_of_bounds(void* place, void* index) {
    emulation::fail(*(emulation::Site*)place, "index %d is outside its array", (int)(u64)index);
}

// x86 takes the count modulo the width where a card clamps it.
void __ubsan_handle_shift_out_of_bounds(void* place, void*, void* count) {
    emulation::fail(*(emulation::Site*)place, "shift by %d bits", (int)(u64)count);
}
}
