/* A stand-in for builds of CPython 3.14 that the test machine lacks. It has the interpreter's symbols, offset table and
 * frames, and its eval loop tail-calls a function per opcode. -DLIBRARY and -DPROGRAM build its two halves apart. */
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

struct string { uint64_t references, type, length, hash, state; char text[16]; };
struct code { uint64_t references; const void *type; uint64_t size; const struct string *name, *file; const void *lines; uint64_t first_line; };
extern uint64_t PyCode_Type[50];
void _PyEval_EvalFrameDefault(const struct code *code, void (*builtin)(void));

#ifndef PROGRAM
struct frame { const struct frame *previous; const struct code *code; const void *instruction; uint64_t owner; };
static struct thread { void *next; pthread_t id; const struct frame *frame; } thread;
static struct interpreter { void *next; struct thread *threads; } interpreter = {NULL, &thread};
uint64_t PyCode_Type[50];

#define OFFSET(position, type, member) [position / 8] = offsetof(struct type, member)
__attribute__((section(".PyRuntime"))) struct runtime { uint64_t table[100]; struct interpreter *interpreters; } _PyRuntime = {{
    0x7970677562656478 /* xdebugpy */, 0x030e00f0,
    OFFSET(40, runtime, interpreters), OFFSET(64, interpreter, next), OFFSET(72, interpreter, threads),
    OFFSET(192, thread, next), OFFSET(216, thread, id), OFFSET(208, thread, frame),
    OFFSET(256, frame, previous), OFFSET(264, frame, code), OFFSET(272, frame, instruction), OFFSET(288, frame, owner),
    OFFSET(336, code, name), OFFSET(320, code, file), OFFSET(344, code, lines), OFFSET(352, code, first_line),
    OFFSET(640, string, text),
}, &interpreter};

/* Smaller files are not examined. */
__asm__(".pushsection .text; .skip 1 << 20; .popsection");

static __attribute__((noipa)) void handle_call(void (*builtin)(void)) __asm__("_TAIL_CALL_CALL.llvm.1234");
static void handle_call(void (*builtin)(void))
{
    builtin();
    __asm__ volatile("");
}

static __attribute__((noipa)) void _TAIL_CALL_start_frame(void (*builtin)(void))
{
    handle_call(builtin);
}

static inline __attribute__((always_inline)) void evaluate(const struct code *code, void (*builtin)(void))
{
    struct frame entry = {thread.frame, NULL, NULL, 3}, frame = {&entry, code, code, 0};
    thread.id = pthread_self();
    thread.frame = &frame;
    _TAIL_CALL_start_frame(builtin);
    thread.frame = entry.previous;
}

__attribute__((noipa)) void _PyEval_EvalFrameDefault(const struct code *code, void (*builtin)(void))
{
    evaluate(code, builtin);
}

__attribute__((noipa)) const void *swap_frames(const void *frames)
{
    const void *old = thread.frame;
    thread.frame = frames;
    return old;
}

/* With LTO, the eval loop's entry function is small enough to be inlined. */
__attribute__((noipa)) void _PyEval_Vector(const struct code *code, void (*builtin)(void))
{
    evaluate(code, builtin);
}
#endif

#ifndef LIBRARY
#include "../work.h"

void _PyEval_Vector(const struct code *code, void (*builtin)(void));

__attribute__((weak)) void run_greenlet(const struct code *code, void (*builtin)(void));

#define STRING(text) (&(struct string){.length = sizeof text - 1, 0, 0x64, text})
#define CODE(name) (&(struct code){.type = PyCode_Type, 0, STRING(name), STRING("app.py"), STRING(""), 1})

static NOINLINE void warm_up(void) { WORK(); }
static NOINLINE void spin(void) { WORK(); }

static NOINLINE void call_back(void)
{
    _PyEval_Vector(CODE("inner"), spin);
    NO_TAIL_CALL();
}

static NOINLINE void switch_away(void)
{
    run_greenlet(CODE("task"), spin);
    NO_TAIL_CALL();
}

int main(void)
{
    warm_up();
    _PyEval_EvalFrameDefault(CODE("outer"), call_back);
    if (run_greenlet)
        _PyEval_EvalFrameDefault(CODE("outer"), switch_away);
}
#endif
