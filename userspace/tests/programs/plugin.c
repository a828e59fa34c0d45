/* A library whose one exported function comes just before the one that does the work. */
#include "work.h"

static void HOT(void);
FUNCTION void entry(void) { HOT(); RETURN_HERE(); }
static FUNCTION void HOT(void) { WORK(); }
