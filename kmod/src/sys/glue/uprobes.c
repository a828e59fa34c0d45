// SPDX-License-Identifier: GPL-2.0
/* Glue for uprobes.rs: the current task's pending uretprobes and their trampoline. */

struct sysprof_return_instance {
	u64 entry_sp, return_address;
};

#if defined(CONFIG_UPROBES) && defined(CONFIG_PER_VMA_LOCK)
static inline struct return_instance *sysprof_first_return_instance(void)
{
	struct uprobe_task *utask = current->utask;

	return unlikely(utask) ? READ_ONCE(utask->return_instances) : NULL;
}

/* Returns the instance after `previous` (the first, if NULL), and copies its fields to `out`. */
struct return_instance *sysprof_next_return_instance(struct return_instance *previous,
						     struct sysprof_return_instance *out)
{
	struct return_instance *next = previous ? previous->next : sysprof_first_return_instance();

	if (next)
		*out = (struct sysprof_return_instance){ next->stack, next->orig_ret_vaddr };
	return next;
}

/*
 * uprobe_get_trampoline_vaddr() is not exported, and struct xol_area is private. The trampoline is
 * at the start of the only anonymous VMA with these flags. See sysprof_find_vma() for the lookup.
 */
bool sysprof_is_uretprobe_trampoline(unsigned long address)
{
	const vm_flags_t flags = VM_EXEC | VM_IO | VM_DONTCOPY;
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;
	unsigned int sequence;

	guard(rcu)();
	if (!mm || !mmap_lock_speculate_try_begin(mm, &sequence))
		return false;
	vma = vma_lookup(mm, address);
	return vma && READ_ONCE(vma->vm_start) == address && !READ_ONCE(vma->vm_file) &&
	       (data_race(vma->vm_flags) & flags) == flags && !mmap_lock_speculate_retry(mm, sequence);
}
#else
static inline void *sysprof_first_return_instance(void) { return NULL; }
void *sysprof_next_return_instance(void *previous, struct sysprof_return_instance *out) { return NULL; }
bool sysprof_is_uretprobe_trampoline(unsigned long address) { return false; }
#endif
