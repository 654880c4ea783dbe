// Switching stacks. ucontext makes a system call at every switch, so x86-64 has its own.
#pragma once
#include <stddef.h>

#if defined(__x86_64__) && defined(__ELF__)

struct Fibre { void** stack_pointer; };

extern "C" __attribute__((visibility("hidden"))) void switch_fibre(Fibre* from, Fibre* to);
asm(".pushsection .text\n"
    "switch_fibre:\n"
    "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "  mov %rsp, (%rdi)\n"
    "  mov (%rsi), %rsp\n"
    "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "  ret\n"
    ".popsection\n");

inline void start_fibre(Fibre* fibre, unsigned char* stack, size_t bytes, void (*body)()) {
    void** top = (void**)(stack + bytes);
    top[-1] = nullptr;
    top[-2] = (void*)body;
    fibre->stack_pointer = top - 8;
}

#else
#include <ucontext.h>

struct Fibre { ucontext_t context; };

inline void switch_fibre(Fibre* from, Fibre* to) { swapcontext(&from->context, &to->context); }

inline void start_fibre(Fibre* fibre, unsigned char* stack, size_t bytes, void (*body)()) {
    getcontext(&fibre->context);
    fibre->context.uc_stack.ss_sp = stack;
    fibre->context.uc_stack.ss_size = bytes;
    makecontext(&fibre->context, body, 0);
}

#endif
