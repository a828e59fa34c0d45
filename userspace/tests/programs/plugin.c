/* A library whose only exported function directly precedes the static one that does the work. */
#include "work.h"

static void HOT(void);
FUNCTION void entry(void) { HOT(); RETURN_HERE(); }
static FUNCTION void HOT(void) { WORK(); }
