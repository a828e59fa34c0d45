// SPDX-License-Identifier: GPL-2.0
/* Glue for spinlock.rs: a raw spinlock, taken with IRQs disabled. */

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
