// SPDX-License-Identifier: GPL-2.0
/*
 * C glue for kernel interfaces that have no Rust bindings. This file compiles glue/ as one unit.
 * Most functions forward a call or read a field; the rest need C macros or inline functions. All
 * sampling policy is in Rust, and the Rust files here declare these functions and their contracts.
 */

#include <linux/cgroup.h>
#include <linux/cpuhotplug.h>
#include <linux/file.h>
#include <linux/irq_work.h>
#include <linux/module.h>
#include <linux/pagemap.h>
#include <linux/perf_event.h>
#include <linux/poll.h>
#include <linux/proc_fs.h>
#include <linux/random.h>
#include <linux/security.h>
#include <linux/tracepoint.h>
#include <linux/uaccess.h>
#include <linux/uprobes.h>
#include <linux/user_namespace.h>
#include <linux/vmalloc.h>
#include <asm/syscall.h>

#include "compat.h"

#ifndef CONFIG_PERF_EVENTS
#error "the sysprof module needs CONFIG_PERF_EVENTS"
#endif

/* Only Rust calls these, so there is no header. */
__diag_push();
__diag_ignore_all("-Wmissing-prototypes", "declared in Rust");
__diag_ignore_all("-Wmissing-declarations", "declared in Rust");

#include "glue/compat.c"
#include "glue/access.c"
#include "glue/pages.c"
#include "glue/device.c"
#include "glue/waker.c"
#include "glue/spinlock.c"
#include "glue/target.c"
#include "glue/uprobes.c"
#include "glue/context.c"
#include "glue/user_memory.c"
#include "glue/counter.c"
#include "glue/hotplug.c"
#include "glue/readahead.c"
#include "glue/unwind.c"

__diag_pop();

#define STRUCT(name, size) static_assert(sizeof(struct sysprof_##name) == (size));
#define FIELD(name, field, offset, size)                                  \
	static_assert(offsetof(struct sysprof_##name, field) == (offset) && \
		      sizeof_field(struct sysprof_##name, field) == (size));
#include "layout.h"
