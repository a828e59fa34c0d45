/* A library whose only exported function directly precedes the static one that does the work. */
#include "work.h"

static void HOT(void);
NOINLINE void entry(void) { HOT(); NO_TAIL_CALL(); }
static NOINLINE void HOT(void) { WORK(); }
