// SPDX-License-Identifier: GPL-2.0
/*
 * A PMU for emulated x86-64 guests, whose overflows arrive in real NMIs.
 *
 * Every generic hardware event counts the nanoseconds for which it is scheduled on a counter. Each
 * CPU's counters are polled by a timer on another CPU, which sends an NMI IPI when an overflow is
 * due. So the NMI can interrupt any code, including the kernel's entry code and sections with IRQs
 * disabled.
 */

#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <asm/apic.h>
#include <asm/nmi.h>

/* With only two counters, perf has to multiplex three events. */
#define N_COUNTERS 2
#define STOPPED U64_MAX
#define MIN_POLL_NS (100 * NSEC_PER_USEC)
#define MAX_POLL_NS NSEC_PER_MSEC
#define UNUSED_POLL_NS (20 * NSEC_PER_MSEC)

struct counter {
	struct perf_event *event;
	/* The time of the next overflow. The NMI handler ignores a counter that is STOPPED. */
	u64 deadline;
};

struct cpu_pmu {
	struct counter counters[N_COUNTERS];
	struct hrtimer timer;
	unsigned int cpu;
	bool is_disabled, nmi_pending;
};

static DEFINE_PER_CPU(struct cpu_pmu, cpu_pmus);
static atomic_t n_events;

static struct counter *counter_of(struct perf_event *event)
{
	return &this_cpu_ptr(&cpu_pmus)->counters[event->hw.idx];
}

static void test_pmu_read(struct perf_event *event)
{
	s64 before = local64_read(&event->hw.prev_count), now;

	if (event->hw.state & PERF_HES_STOPPED)
		return;
	do {
		now = ktime_get_mono_fast_ns();
	} while (!local64_try_cmpxchg(&event->hw.prev_count, &before, now));
	local64_add(now - before, &event->count);
}

static void test_pmu_start(struct perf_event *event, int flags)
{
	const u64 now = ktime_get_mono_fast_ns();
	const s64 left = local64_read(&event->hw.period_left);

	local64_set(&event->hw.prev_count, now);
	event->hw.state = 0;
	barrier();
	if (is_sampling_event(event))
		WRITE_ONCE(counter_of(event)->deadline, now + (left > 0 ? left : event->hw.sample_period));
}

static void test_pmu_stop(struct perf_event *event, int flags)
{
	const u64 deadline = xchg(&counter_of(event)->deadline, STOPPED);

	if (deadline != STOPPED)
		local64_set(&event->hw.period_left, max_t(s64, deadline - ktime_get_mono_fast_ns(), 1));
	test_pmu_read(event);
	event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
}

static int test_pmu_add(struct perf_event *event, int flags)
{
	for (event->hw.idx = 0; event->hw.idx < N_COUNTERS; event->hw.idx++) {
		if (counter_of(event)->event)
			continue;
		counter_of(event)->event = event;
		event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
		if (flags & PERF_EF_START)
			test_pmu_start(event, PERF_EF_RELOAD);
		return 0;
	}
	return -EAGAIN;
}

static void test_pmu_del(struct perf_event *event, int flags)
{
	test_pmu_stop(event, PERF_EF_UPDATE);
	counter_of(event)->event = NULL;
}

static void test_pmu_enable(struct pmu *pmu) { this_cpu_write(cpu_pmus.is_disabled, false); }
static void test_pmu_disable(struct pmu *pmu) { this_cpu_write(cpu_pmus.is_disabled, true); }
static void test_pmu_destroy(struct perf_event *event) { atomic_dec(&n_events); }

static int test_pmu_event_init(struct perf_event *event)
{
	if (event->attr.type != PERF_TYPE_HARDWARE || event->attr.config >= PERF_COUNT_HW_MAX)
		return -ENOENT;
	if (event->attr.precise_ip || has_branch_stack(event))
		return -EOPNOTSUPP;
	if (event->attr.freq && event->attr.sample_freq) {
		event->hw.sample_period = NSEC_PER_SEC / event->attr.sample_freq;
		local64_set(&event->hw.period_left, event->hw.sample_period);
	}
	event->destroy = test_pmu_destroy;
	atomic_inc(&n_events);
	return 0;
}

static struct pmu test_pmu = {
	.module = THIS_MODULE,
	.task_ctx_nr = perf_hw_context,
	.event_init = test_pmu_event_init,
	.pmu_enable = test_pmu_enable,
	.pmu_disable = test_pmu_disable,
	.add = test_pmu_add,
	.del = test_pmu_del,
	.start = test_pmu_start,
	.stop = test_pmu_stop,
	.read = test_pmu_read,
};

/* perf_event_overflow() is not exported, so nothing throttles these events. */
static void overflow(struct perf_event *event, struct pt_regs *regs)
{
	struct perf_sample_data data;

	if (user_mode(regs) ? event->attr.exclude_user : event->attr.exclude_kernel)
		return;
	perf_sample_data_init(&data, 0, event->hw.sample_period);
	READ_ONCE(event->overflow_handler)(event, &data, regs);
}

static int test_pmu_nmi(unsigned int type, struct pt_regs *regs)
{
	struct cpu_pmu *pmu = this_cpu_ptr(&cpu_pmus);

	if (!READ_ONCE(pmu->nmi_pending))
		return NMI_DONE;
	for (struct counter *it = pmu->counters; it < pmu->counters + N_COUNTERS; it++) {
		if (pmu->is_disabled || it->deadline > ktime_get_mono_fast_ns())
			continue;
		overflow(it->event, regs);
		/* The period starts after the handler, so that a slow guest still makes progress. */
		WRITE_ONCE(it->deadline, ktime_get_mono_fast_ns() + it->event->hw.sample_period);
	}
	smp_store_release(&pmu->nmi_pending, false);
	return NMI_HANDLED;
}

static enum hrtimer_restart poll_counters(struct hrtimer *timer)
{
	struct cpu_pmu *pmu = container_of(timer, struct cpu_pmu, timer);
	const u64 now = ktime_get_mono_fast_ns();
	u64 next = now + (atomic_read(&n_events) ? MAX_POLL_NS : UNUSED_POLL_NS);
	bool is_due = false;

	/* Keep at most one NMI in flight, so that none is merged with another or left unhandled. */
	if (cpu_online(pmu->cpu) && !smp_load_acquire(&pmu->nmi_pending)) {
		for (unsigned int index = 0; index < N_COUNTERS; index++) {
			const u64 deadline = READ_ONCE(pmu->counters[index].deadline);

			if (deadline <= now)
				is_due = true;
			else
				next = min(next, deadline);
		}
	}
	if (is_due) {
		smp_store_mb(pmu->nmi_pending, true);
		__apic_send_IPI_mask(cpumask_of(pmu->cpu), NMI_VECTOR);
	}
	hrtimer_set_expires(timer, ktime_add_ns(ktime_get(), max_t(u64, next - now, MIN_POLL_NS)));
	return HRTIMER_RESTART;
}

static void start_polling(void *pmu)
{
	hrtimer_start(&((struct cpu_pmu *)pmu)->timer, 0, HRTIMER_MODE_ABS_PINNED_HARD);
}

/* There is no exit function: the module stays until the guest powers off. */
static int __init test_pmu_init(void)
{
	unsigned int cpu;
	int error;

	for_each_possible_cpu(cpu) {
		struct cpu_pmu *pmu = per_cpu_ptr(&cpu_pmus, cpu);

		pmu->cpu = cpu;
		for (unsigned int index = 0; index < N_COUNTERS; index++)
			pmu->counters[index].deadline = STOPPED;
		hrtimer_setup(&pmu->timer, poll_counters, CLOCK_MONOTONIC, HRTIMER_MODE_ABS_PINNED_HARD);
	}
	error = register_nmi_handler(NMI_LOCAL, test_pmu_nmi, 0, "sysprof-test");
	if (error)
		return error;
	/* Perf routes generic hardware events to the PMU that has type PERF_TYPE_RAW. */
	error = perf_pmu_register(&test_pmu, "cpu", PERF_TYPE_RAW);
	if (error) {
		unregister_nmi_handler(NMI_LOCAL, "sysprof-test");
		return error;
	}
	for_each_possible_cpu(cpu)
		smp_call_function_single(cpumask_next_wrap(cpu, cpu_online_mask), start_polling,
					 per_cpu_ptr(&cpu_pmus, cpu), true);
	return 0;
}
module_init(test_pmu_init);

MODULE_DESCRIPTION("A PMU that overflows in NMIs, for sysprof's tests");
MODULE_LICENSE("GPL");
