/* A stand-in for the greenlet extension: runs code of interpreter.c on a new list of frames. */
const void *swap_frames(const void *frames);
void _PyEval_EvalFrameDefault(const void *code, void (*builtin)(void));

void run_greenlet(const void *code, void (*builtin)(void))
{
    const void *frames = swap_frames(0);
    _PyEval_EvalFrameDefault(code, builtin);
    swap_frames(frames);
}
