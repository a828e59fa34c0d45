/* A workload that spins at a fixed stack depth. A round is a million instructions. */
#include "timed.h"

NOIPA static void descend(int depth)
{
#ifdef FRAME_BYTES
    volatile char locals[FRAME_BYTES];
    locals[0] = 0;
#endif
    if (depth > 1)
        descend(depth - 1);
    else
        WORK(166667); /* six instructions per turn */
}

static void one_round(int depth)
{
    descend(depth);
}
