// A fiber is entered once through its ucontext. Later switches are long jumps, which unlike swapcontext make no system
// call. The fortified longjmp refuses to jump to another stack, so fortification is turned off.
#undef _FORTIFY_SOURCE

#include "tests/emulation/fibers.h"

#include "base/memory.h"
#include "tests/emulation/runtime.h"

#include <sanitizer/common_interface_defs.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

// This is enough for a sanitizer to write its report.
#define STACK_BYTES (256 * KIB)

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

// AddressSanitizer does not intercept the compiler's built-in jump. It would make a system call for each longjmp.
#if defined(__x86_64__) || !defined(__clang__)
typedef void *jump_place[5];
#define MARK __builtin_setjmp
#define JUMP __builtin_longjmp
#else
typedef jmp_buf jump_place;
#define MARK _setjmp
#define JUMP _longjmp
#endif
#define UNSANITIZED __attribute__((noinline, no_sanitize("address")))

struct fiber {
    jump_place place;
    const void *stack;
    size_t stack_bytes;
    void *sanitizer_state;
    void (*function)(void); // NULL while it is idle
    struct fiber *next_idle;
};

static struct fiber caller, *current, *idle;

static void sanitizer_start_switch(struct fiber *from, const struct fiber *to)
{
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&from->sanitizer_state, to->stack, to->stack_bytes);
}

static void sanitizer_finish_switch(const struct fiber *arrived)
{
    bool is_caller = arrived == &caller;
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(arrived->sanitizer_state, is_caller ? NULL : &caller.stack,
                                        is_caller ? NULL : &caller.stack_bytes);
}

UNSANITIZED static void jump_to(struct fiber *fiber)
{
    JUMP(fiber->place, 1);
}

UNSANITIZED static void switch_to(struct fiber *from, struct fiber *to)
{
    if (!MARK(from->place)) {
        sanitizer_start_switch(from, to);
        jump_to(to);
    }
    sanitizer_finish_switch(from);
}

void fiber_yield(void)
{
    switch_to(current, &caller);
}

static void serve(void)
{
    for (sanitizer_finish_switch(current);; current->function = NULL) {
        fiber_yield();
        current->function();
    }
}

// Fibers are reused, and never freed.
UNSANITIZED static void add_idle_fiber(void)
{
    static ucontext_t context;
    void *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED || getcontext(&context) != 0)
        rule_broken("the host cannot make another fiber");
    current = idle = NEW(struct fiber);
    current->stack = context.uc_stack.ss_sp = stack;
    current->stack_bytes = context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    if (!MARK(caller.place)) {
        sanitizer_start_switch(&caller, current);
        setcontext(&context);
    }
    sanitizer_finish_switch(&caller);
}

struct fiber *fiber_run(struct fiber *fiber, void (*function)(void))
{
    if (!fiber && !idle)
        add_idle_fiber();
    current = fiber ? fiber : idle;
    if (!fiber) {
        idle = current->next_idle;
        current->function = function;
    }
    switch_to(&caller, current);
    if (current->function)
        return current;
    current->next_idle = idle;
    idle = current;
    return NULL;
}
