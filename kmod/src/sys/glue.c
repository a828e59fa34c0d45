// SPDX-License-Identifier: GPL-2.0
/*
 * The parts of the module that need kernel interfaces with no Rust bindings. Most functions only
 * forward a call or read a field. The rest are the short routines that C's macros and inline
 * functions force to be here: the kernel stack walk, the search of a task's counters, the hotplug
 * work item, the tracepoint probes, the naming of an inode, the lockless lookup of a mapping, and
 * the pinning of a file.
 *
 * What to sample, keep and write is decided in Rust. The Rust files beside this one declare these
 * functions and state their contracts.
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
#include <linux/user_namespace.h>
#include <linux/vmalloc.h>
#include <asm/syscall.h>
#include <asm/unwind.h>

#include "compat.h"

#ifndef CONFIG_X86_64
#error "the sysprof module supports x86-64 only; use the perf backend"
#endif
#ifndef CONFIG_PERF_EVENTS
#error "the sysprof module needs CONFIG_PERF_EVENTS"
#endif

/* Only Rust calls these, so there is no header. */
__diag_push();
__diag_ignore_all("-Wmissing-prototypes", "declared in Rust");
__diag_ignore_all("-Wmissing-declarations", "declared in Rust");

/* compat.rs */

#undef MODULE_PARAM_PREFIX
#ifdef MODULE
#define MODULE_PARAM_PREFIX
#else
#define MODULE_PARAM_PREFIX "sysprof."
#endif

static unsigned int rate = 200;
module_param(rate, uint, 0444);
MODULE_PARM_DESC(rate, "Samples a second on each CPU in a classic session");

unsigned int sysprof_rate_parameter(void) { return rate; }
void sysprof_synchronize_rcu(void) { synchronize_rcu(); }

/* access.rs */

bool sysprof_perfmon_capable(void) { return perfmon_capable(); }
int sysprof_perf_allow_kernel(void) { return perf_allow_kernel(); }
int sysprof_locked_down(void) { return security_locked_down(LOCKDOWN_PERF); }
bool sysprof_ptrace_capable(void) { return ns_capable_noaudit(&init_user_ns, CAP_SYS_PTRACE); }
u32 sysprof_current_uid(void) { return __kuid_val(current_uid()); }
u32 sysprof_current_gid(void) { return __kgid_val(current_gid()); }

u64 sysprof_current_capabilities(void)
{
	return current_user_ns() == &init_user_ns ? current_cred()->cap_permitted.val : 0;
}

/*
 * Whether such a user could trace the task, as __ptrace_may_access() and commoncap decide it. The
 * real credentials count: overlayfs lends a task those of its mounter.
 */
bool sysprof_current_belongs_to(u32 user, u32 group, u64 capabilities)
{
	const struct cred *cred = current_real_cred();
	const struct user_namespace *ns = cred->user_ns;
	const kuid_t uid = KUIDT_INIT(user);
	const kgid_t gid = KGIDT_INIT(group);

	while (ns->level > 1)
		ns = ns->parent;
	guard(rcu)();
	return uid_eq(cred->uid, uid) && uid_eq(cred->euid, uid) && uid_eq(cred->suid, uid) &&
	       gid_eq(cred->gid, gid) && gid_eq(cred->egid, gid) && gid_eq(cred->sgid, gid) &&
	       (ns->level ? uid_eq(ns->owner, uid) : !(cred->cap_permitted.val & ~capabilities)) &&
	       sysprof_is_dumpable();
}

/* pages.rs */

void *sysprof_vmalloc_user(unsigned long size) { return vmalloc_user(size); }
void sysprof_vfree(void *start) { vfree(start); }
unsigned long sysprof_totalram_pages(void) { return totalram_pages(); }
unsigned long sysprof_available_pages(void) { return si_mem_available(); }

/* device.rs */

unsigned long sysprof_vma_pgoff(struct vm_area_struct *vma) { return vma->vm_pgoff; }
void sysprof_vma_set_ops(struct vm_area_struct *vma, const void *ops) { vma->vm_ops = ops; }
struct file *sysprof_fault_file(struct vm_fault *vmf) { return vmf->vma->vm_file; }
unsigned long sysprof_fault_pgoff(struct vm_fault *vmf) { return vmf->pgoff; }

void sysprof_fault_set_page(struct vm_fault *vmf, const void *address)
{
	vmf->page = vmalloc_to_page(address);
	get_page(vmf->page);
}

struct module *sysprof_this_module(void) { return THIS_MODULE; }
bool sysprof_module_get(void) { return try_module_get(THIS_MODULE); }
void sysprof_module_put(void) { module_put(THIS_MODULE); }

static struct proc_ops sysprof_proc_ops;

struct proc_dir_entry *sysprof_proc_create(const char *name, umode_t mode,
					   const struct file_operations *fops)
{
	sysprof_proc_ops.proc_open = fops->open;
	sysprof_proc_ops.proc_read = fops->read;
	sysprof_proc_ops.proc_poll = fops->poll;
	sysprof_proc_ops.proc_lseek = fops->llseek;
	sysprof_proc_ops.proc_release = fops->release;
	return proc_create(name, mode, NULL, &sysprof_proc_ops);
}

void sysprof_proc_remove(struct proc_dir_entry *entry) { proc_remove(entry); }

/* waker.rs */

struct sysprof_waker {
	struct irq_work work;
	wait_queue_head_t queue;
	struct rcu_head rcu;
};

static void sysprof_waker_run(struct irq_work *work)
{
	wake_up_interruptible_all(&container_of(work, struct sysprof_waker, work)->queue);
}

struct sysprof_waker *sysprof_waker_new(void)
{
	struct sysprof_waker *waker = kzalloc(sizeof(*waker), GFP_KERNEL);

	if (waker) {
		init_irq_work(&waker->work, sysprof_waker_run);
		init_waitqueue_head(&waker->queue);
	}
	return waker;
}

void sysprof_waker_wake(struct sysprof_waker *waker) { irq_work_queue(&waker->work); }

void sysprof_waker_poll_wait(struct sysprof_waker *waker, struct file *file, poll_table *table)
{
	poll_wait(file, &waker->queue, table);
}

void sysprof_waker_free(struct sysprof_waker *waker)
{
	/*
	 * The work can be running on two CPUs at once, and the first to finish ends the wait. The
	 * other is in an interrupt, or under RCU on PREEMPT_RT; unloading waits for a grace period too.
	 */
	irq_work_sync(&waker->work);
	kfree_rcu(waker, rcu);
}

/* spinlock.rs */

raw_spinlock_t *sysprof_lock_new(void)
{
	raw_spinlock_t *lock = kzalloc(sizeof(*lock), GFP_KERNEL);

	if (lock)
		raw_spin_lock_init(lock);
	return lock;
}

unsigned long sysprof_lock(raw_spinlock_t *lock)
{
	unsigned long flags;

	raw_spin_lock_irqsave(lock, flags);
	return flags;
}

void sysprof_unlock(raw_spinlock_t *lock, unsigned long flags)
{
	raw_spin_unlock_irqrestore(lock, flags);
}

/* target.rs */

bool sysprof_namespace_is_first(struct pid_namespace *ns) { return ns->level == 0; }

struct task_struct *sysprof_task_get(int tid, struct pid_namespace *ns)
{
	guard(rcu)();
	return get_pid_task(find_pid_ns(tid, ns), PIDTYPE_PID);
}

void sysprof_task_put(struct task_struct *task) { put_task_struct(task); }

#ifdef CONFIG_CGROUPS
struct cgroup *sysprof_cgroup_get(int fd) { return cgroup_get_from_fd(fd); }
void sysprof_cgroup_put(struct cgroup *cgroup) { cgroup_put(cgroup); }
#else
struct cgroup *sysprof_cgroup_get(int fd) { return ERR_PTR(-EOPNOTSUPP); }
void sysprof_cgroup_put(struct cgroup *cgroup) { }
#endif

bool sysprof_current_under_cgroup(struct cgroup *cgroup)
{
	guard(rcu)();
	return task_under_cgroup_hierarchy(current, cgroup);
}

/* context.rs */

struct sysprof_task {
	u64 ip, sp, bp, bx;
	u64 start_stack, fs_base;
	s32 pid, tid;
	bool is_user_task, in_execve, is_64_bit, in_syscall;
};

/* A struct pid is freed through RCU, which cannot happen while interrupts are off. */
static noinline void sysprof_current_ids(struct pid_namespace *ns, struct sysprof_task *out)
{
	out->pid = pid_nr_ns(READ_ONCE(current->signal->pids[PIDTYPE_TGID]), ns);
	out->tid = pid_nr_ns(READ_ONCE(current->thread_pid), ns);
}

void sysprof_current_task(struct pid_namespace *ns, struct sysprof_task *out)
{
	struct task_struct *task = current;
	struct pt_regs *regs = task_pt_regs(task);

	out->ip = regs->ip;
	out->sp = regs->sp;
	out->bp = regs->bp;
	out->bx = regs->bx;
	out->start_stack = task->mm ? task->mm->start_stack : 0;
	out->fs_base = task->thread.fsbase;
	out->is_user_task = is_user_task(task);
	out->in_execve = task->in_execve;
	out->is_64_bit = user_64bit_mode(regs);
	out->in_syscall = syscall_get_nr(task, regs) != -1;
	if (likely(!ns->level)) {
		/* A task keeps its ids of the first namespace in itself, even after giving them up. */
		bool has_ids = READ_ONCE(task->thread_pid);

		out->pid = has_ids ? task->tgid : 0;
		out->tid = has_ids ? task->pid : 0;
	} else {
		sysprof_current_ids(ns, out);
	}
}

void sysprof_user_registers(u64 *out)
{
	const struct pt_regs *regs = task_pt_regs(current);
	const u64 values[] = {
		regs->ax, regs->bx, regs->cx, regs->dx, regs->si, regs->di, regs->bp, regs->sp, regs->ip,
		regs->r8, regs->r9, regs->r10, regs->r11, regs->r12, regs->r13, regs->r14, regs->r15,
	};

	memcpy(out, values, sizeof(values));
}

/* A timer's or an NMI's handler counts as one hard interrupt itself. */
bool sysprof_interrupted_an_interrupt(void)
{
	return in_serving_softirq() || hardirq_count() > HARDIRQ_OFFSET;
}

u64 sysprof_now(void) { return ktime_get_mono_fast_ns(); }
unsigned int sysprof_cpu(void) { return smp_processor_id(); }
void sysprof_irq_restore(unsigned long flags) { local_irq_restore(flags); }

unsigned long sysprof_irq_save(void)
{
	unsigned long flags;

	local_irq_save(flags);
	return flags;
}

/* Returns the bytes copied. A range that reaches past the user's half would be refused whole. */
unsigned long sysprof_copy_from_user(void *to, unsigned long from, unsigned long size)
{
	const unsigned long limit = TASK_SIZE_MAX;

	if (from >= limit)
		return 0;
	size = min(size, limit - from);
	return size - copy_from_user_nmi(to, (const void __user *)from, size);
}

/* counter.rs */

/* MAX_INTERRUPTS, which is private to perf's core. */
#define SYSPROF_THROTTLED (~0ULL)

struct sysprof_overflow {
	struct perf_event *event;
	struct pt_regs *regs;
	u64 period, address;
	bool in_kernel, throttled, is_idle;
};

struct sysprof_callback {
	void (*overflow)(const void *callback, const void *overflow);
};

static void sysprof_overflow(struct perf_event *event, struct perf_sample_data *data,
			     struct pt_regs *regs)
{
	const struct sysprof_callback *callback = event->overflow_handler_context;
	const struct sysprof_overflow overflow = {
		.event = event,
		.regs = regs,
		.period = data->period,
		.address = data->sample_flags & PERF_SAMPLE_ADDR ? data->addr : 0,
		.in_kernel = !user_mode(regs),
		.throttled = event->hw.interrupts == SYSPROF_THROTTLED,
		.is_idle = is_idle_task(current),
	};

	sysprof_guard_overflow();
	callback->overflow(callback, &overflow);
}

struct sysprof_counter_attr {
	u64 config, period;
	u32 kind;
	bool is_frequency, inherit, on_exec, when_idle;
};

struct perf_event *sysprof_counter_new(const struct sysprof_counter_attr *wanted, int cpu,
				       struct task_struct *task, void *callback)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = wanted->kind,
		.config = wanted->config,
		.sample_period = wanted->period,
		.freq = wanted->is_frequency,
		.inherit = wanted->inherit,
		.disabled = wanted->on_exec,
		.enable_on_exec = wanted->on_exec,
		.exclude_guest = 1,
		.exclude_idle = !wanted->when_idle,
	};

	return perf_event_create_kernel_counter(&attr, cpu, task, sysprof_overflow, callback);
}

void sysprof_counter_free(struct perf_event *event) { perf_event_release_kernel(event); }
void sysprof_counter_set_period(struct perf_event *event, u64 ns) { event->hw.sample_period = ns; }

void sysprof_counter_restart_rate_limit(struct perf_event *event)
{
	if (event->hw.interrupts != SYSPROF_THROTTLED)
		event->hw.interrupts = 0;
}

bool sysprof_current_has_counter(const void *callback)
{
	struct perf_event_context *context;
	struct perf_event *event;

	/* A context switch may trade this task's context for a relative's. */
	guard(preempt)();
	guard(rcu)();
	context = rcu_dereference(current->perf_event_ctxp);
	if (!context)
		return false;
	list_for_each_entry_rcu(event, &context->event_list, event_entry)
		if (event->overflow_handler_context == callback)
			return READ_ONCE(event->state) >= PERF_EVENT_STATE_INACTIVE;
	return false;
}

/* As perf_callchain_kernel(), which is not exported. Software events have only some registers. */
unsigned long sysprof_kernel_stack(struct pt_regs *regs, u64 *out, unsigned long room)
{
	struct unwind_state state;
	unsigned long count = 0, address;

	if (regs->flags & X86_EFLAGS_FIXED) {
		out[count++] = regs->ip;
		unwind_start(&state, current, regs, NULL);
	} else {
		unwind_start(&state, current, NULL, (void *)regs->sp);
	}
	for (; count < room && (address = unwind_get_return_address(&state)); unwind_next_frame(&state))
		out[count++] = address;
	return count;
}

/* hotplug.rs */

struct sysprof_hotplug {
	struct hlist_node node;
	struct work_struct work;
	int state;
	void (*online)(const void *data, unsigned int cpu);
	const void *data;
	struct cpumask pending;
};

static int sysprof_cpu_came(unsigned int cpu, struct hlist_node *node)
{
	struct sysprof_hotplug *hotplug = container_of(node, struct sysprof_hotplug, node);

	cpumask_set_cpu(cpu, &hotplug->pending);
	queue_work(system_highpri_wq, &hotplug->work);
	return 0;
}

static void sysprof_hotplug_run(struct work_struct *work)
{
	struct sysprof_hotplug *hotplug = container_of(work, struct sysprof_hotplug, work);
	unsigned int cpu;

	for_each_possible_cpu(cpu)
		if (cpumask_test_and_clear_cpu(cpu, &hotplug->pending))
			hotplug->online(hotplug->data, cpu);
}

int sysprof_hotplug_setup(void)
{
	return cpuhp_setup_state_multi(CPUHP_AP_ONLINE_DYN, "sysprof:online", sysprof_cpu_came, NULL);
}

void sysprof_hotplug_remove(int state) { cpuhp_remove_multi_state(state); }

struct sysprof_hotplug *sysprof_hotplug_watch(int state, void (*online)(const void *, unsigned int),
					      const void *data)
{
	struct sysprof_hotplug *hotplug = kzalloc(sizeof(*hotplug), GFP_KERNEL);
	int error;

	if (!hotplug)
		return ERR_PTR(-ENOMEM);
	INIT_WORK(&hotplug->work, sysprof_hotplug_run);
	hotplug->state = state;
	hotplug->online = online;
	hotplug->data = data;
	error = cpuhp_state_add_instance_nocalls(state, &hotplug->node);
	if (!error)
		return hotplug;
	kfree(hotplug);
	return ERR_PTR(error);
}

void sysprof_hotplug_unwatch(struct sysprof_hotplug *hotplug)
{
	cpuhp_state_remove_instance_nocalls(hotplug->state, &hotplug->node);
	cancel_work_sync(&hotplug->work);
	kfree(hotplug);
}

bool sysprof_cpu_possible(unsigned int cpu) { return cpu < nr_cpu_ids && cpu_possible(cpu); }
bool sysprof_cpu_online(unsigned int cpu) { return cpu < nr_cpu_ids && cpu_online(cpu); }

/* readahead.rs */

struct sysprof_file_read {
	struct inode *inode;
	u64 first_page, n_pages, file_bytes, device, number;
	bool repeated, ends_at_cached, may_lock;
};

struct sysprof_probe {
	void (*file_read)(const void *probe, const void *read);
};

static void sysprof_file_read(const struct sysprof_probe *probe, struct inode *inode, pgoff_t index,
			      unsigned long pages, bool by_order)
{
	const struct sysprof_file_read read = {
		.inode = inode,
		.first_page = index,
		.n_pages = pages,
		.file_bytes = i_size_read(inode),
		.device = new_encode_dev(inode->i_sb->s_dev),
		.number = inode->i_ino,
		/* What page_cache_ra_order() cannot add, it hands to page_cache_ra_unbounded(). */
		.repeated = by_order && !mapping_large_folio_support(inode->i_mapping),
		.ends_at_cached = by_order,
		/* Before 7.0, probes run with preemption off. */
		.may_lock = preemptible() || !IS_ENABLED(CONFIG_PREEMPT_RT),
	};

	probe->file_read(probe, &read);
}

static void sysprof_ra_unbounded(void *probe, struct inode *inode, pgoff_t index,
				 unsigned long nr_to_read, unsigned long lookahead_size)
{
	sysprof_file_read(probe, inode, index, nr_to_read, false);
}

static void sysprof_ra_order(void *probe, struct inode *inode, pgoff_t index,
			     struct file_ra_state *ra)
{
	sysprof_file_read(probe, inode, index, ra->size, true);
}

static struct sysprof_tracepoint {
	const char *name;
	void *function;
	struct tracepoint *found;
} sysprof_tracepoints[] = {
	{ "page_cache_ra_unbounded", sysprof_ra_unbounded },
	{ "page_cache_ra_order", sysprof_ra_order },
};

#ifdef CONFIG_TRACEPOINTS
static void sysprof_match_tracepoint(struct tracepoint *tracepoint, void *wanted)
{
	if (!strcmp(tracepoint->name, ((struct sysprof_tracepoint *)wanted)->name))
		WRITE_ONCE(((struct sysprof_tracepoint *)wanted)->found, tracepoint);
}

int sysprof_probe_register(unsigned int which, void *probe)
{
	struct sysprof_tracepoint *wanted = &sysprof_tracepoints[which];

	for_each_kernel_tracepoint(sysprof_match_tracepoint, wanted);
	if (!wanted->found)
		return -EOPNOTSUPP;
	return tracepoint_probe_register(wanted->found, wanted->function, probe);
}

void sysprof_probe_unregister(unsigned int which, void *probe)
{
	tracepoint_probe_unregister(sysprof_tracepoints[which].found,
				    sysprof_tracepoints[which].function, probe);
}
#else
int sysprof_probe_register(unsigned int which, void *probe)
{
	(void)sysprof_tracepoints;
	return -EOPNOTSUPP;
}

void sysprof_probe_unregister(unsigned int which, void *probe) { }
#endif

void sysprof_probe_synchronize(void) { tracepoint_synchronize_unregister(); }

bool sysprof_page_cached(struct inode *inode, unsigned long index)
{
	void *entry = xa_load(&inode->i_mapping->i_pages, index);

	return entry && !xa_is_value(entry);
}

/*
 * Writes the path so that it ends with the buffer, and returns its start or an error.
 *
 * This takes no reference to the name. The last one to be put would evict its folder, under the
 * locks of a read; and a reader inside the filesystem holds no mount, so umount would find it busy.
 */
long sysprof_inode_path(struct inode *inode, char *buffer, int size)
{
	struct dentry *alias, *dentry = NULL;
	char *path;

	guard(rcu)();
	scoped_guard(spinlock, &inode->i_lock) {
		for_each_alias(alias, inode) {
			if (READ_ONCE(alias->d_flags) & DCACHE_NORCU)
				continue;
			dentry = alias;
			if (!d_unhashed(alias))
				break;
		}
	}
	if (!dentry)
		return -ENOENT;
	path = dentry_path_raw(dentry, buffer, size);
	return IS_ERR(path) ? PTR_ERR(path) : path - buffer;
}

/* space.rs, pinned.rs and rcu.rs, which only the table unwinder uses */

struct sysprof_space {
	u64 id;
	u32 sequence;
};

struct sysprof_mapping {
	u64 start, end, offset, inode;
	bool is_executable, is_vdso;
};

struct sysprof_time {
	s64 seconds;
	u32 nanoseconds;
};

#ifdef SYSPROF_UNWIND
u64 sysprof_random(void) { return get_random_u64(); }

void sysprof_current_space(struct sysprof_space *out)
{
	struct mm_struct *mm = current->mm;

	if (mm) {
		out->id = mm->context.ctx_id;
		out->sequence = raw_read_seqcount(&mm->mm_lock_seq);
	}
}

/*
 * As find_active_uprobe_speculative(). Areas and files are SLAB_TYPESAFE_BY_RCU: either may be
 * reused while it is read, and the second look at the sequence then discards what was read. If this
 * has interrupted a writer, the sequence is odd and the half-changed tree is never entered.
 */
bool sysprof_find_mapping(unsigned long address, unsigned int sequence, struct sysprof_mapping *out)
{
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;
	struct file *file;
	unsigned int found;

	guard(rcu)();
	if (!mm || !mmap_lock_speculate_try_begin(mm, &found) || found != sequence)
		return false;
	vma = vma_lookup(mm, address);
	if (vma) {
		file = READ_ONCE(vma->vm_file);
		out->start = READ_ONCE(vma->vm_start);
		out->end = READ_ONCE(vma->vm_end);
		out->offset = file ? READ_ONCE(vma->vm_pgoff) << PAGE_SHIFT : 0;
		out->inode = file ? (unsigned long)READ_ONCE(file->f_inode) : 0;
		out->is_executable = data_race(vma->vm_flags) & VM_EXEC;
		out->is_vdso = !file && out->start == (unsigned long)READ_ONCE(mm->context.vdso);
	}
	return !mmap_lock_speculate_retry(mm, sequence);
}

/* The path keeps the filesystem mounted, as a reference to one of its inodes requires. */
struct sysprof_pin {
	struct path path;
	struct inode *inode;
};

struct sysprof_pin *sysprof_pin(int fd)
{
	struct sysprof_pin *pin;
	CLASS(fd, opened)(fd);

	if (fd_empty(opened) || !(fd_file(opened)->f_mode & FMODE_READ))
		return ERR_PTR(-EBADF);
	if (!S_ISREG(file_inode(fd_file(opened))->i_mode))
		return ERR_PTR(-EINVAL);
	pin = kzalloc(sizeof(*pin), GFP_KERNEL);
	if (pin) {
		pin->path = fd_file(opened)->f_path;
		path_get(&pin->path);
		pin->inode = d_real_inode(pin->path.dentry);
		ihold(pin->inode);
	}
	return pin;
}

void sysprof_unpin(struct sysprof_pin *pin)
{
	iput(pin->inode);
	path_put(&pin->path);
	kfree(pin);
}

static struct sysprof_time sysprof_time(struct timespec64 time)
{
	return (struct sysprof_time){ time.tv_sec, time.tv_nsec };
}

u64 sysprof_pin_inode(struct sysprof_pin *pin) { return (unsigned long)pin->inode; }
u64 sysprof_pin_bytes(struct sysprof_pin *pin) { return i_size_read(pin->inode); }

/* A memfd's first descriptor does not count as a writer, but its mappings do. */
bool sysprof_pin_has_writer(struct sysprof_pin *pin)
{
	return inode_is_open_for_write(pin->inode) || mapping_writably_mapped(pin->inode->i_mapping);
}

struct sysprof_time sysprof_pin_ctime(struct sysprof_pin *pin)
{
	return sysprof_time(inode_get_ctime(pin->inode));
}

struct sysprof_time sysprof_pin_next_ctime(struct sysprof_pin *pin)
{
	return sysprof_time(current_time(pin->inode));
}

int sysprof_pin_stat_ctime(struct sysprof_pin *pin, struct sysprof_time *out)
{
	struct kstat stat;
	int error = vfs_getattr(&pin->path, &stat, STATX_CTIME, AT_STATX_SYNC_AS_STAT);

	if (!error)
		*out = sysprof_time(stat.ctime);
	return error;
}
#endif

__diag_pop();

#define STRUCT(name, size) static_assert(sizeof(struct sysprof_##name) == (size));
#define FIELD(name, field, offset, size)                                  \
	static_assert(offsetof(struct sysprof_##name, field) == (offset) && \
		      sizeof_field(struct sysprof_##name, field) == (size));
#include "layout.h"
