// SPDX-License-Identifier: GPL-2.0
/* Glue for waker.rs: waking pollers from IRQ or NMI context through irq_work. */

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
	 * The work can run on two CPUs at once, and irq_work_sync() waits only for the first. The
	 * other runs in an IRQ, or under RCU on PREEMPT_RT, so a grace period waits for it. Module
	 * unload waits for a grace period too.
	 */
	irq_work_sync(&waker->work);
	kfree_rcu(waker, rcu);
}
