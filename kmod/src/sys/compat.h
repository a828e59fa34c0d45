/* SPDX-License-Identifier: GPL-2.0 */
/* C API differences between Linux 6.18 and 7.3. compat.rs covers the Rust differences. */

#include <linux/dcache.h>
#include <linux/irqflags.h>
#include <linux/sched.h>
#include <linux/sched/coredump.h>
#include <linux/version.h>

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 18, 0)
#error "the sysprof module needs Linux 6.18 or later; use the perf backend"
#endif

/* Later kernels store dumpability in the task's exec_state, not in its mm. */
#if __has_include(<linux/sched/exec_state.h>)
#include <linux/sched/exec_state.h>
#define sysprof_is_dumpable() \
	(READ_ONCE(rcu_dereference(current->exec_state)->dumpable) == TASK_DUMPABLE_OWNER)
#else
#define sysprof_is_dumpable() (current->mm && get_dumpable(current->mm) == SUID_DUMP_USER)
#endif

/* New in 7.1. */
#ifndef for_each_alias
#define for_each_alias(dentry, inode) hlist_for_each_entry(dentry, &(inode)->i_dentry, d_u.d_alias)
#endif

#if LINUX_VERSION_MAJOR < 7
/* Only some stable releases have this function. */
#define is_user_task(task) ((task)->mm && !((task)->flags & (PF_KTHREAD | PF_USER_WORKER)))

/*
 * 6.18.15 calls a software event's overflow handler with IRQs enabled, so an hrtimer sample could
 * interrupt a page fault sample. Later stable releases fix this, but no macro detects the fix.
 */
#define sysprof_guard_overflow() guard(irqsave)()
#else
#define sysprof_guard_overflow()
#endif
