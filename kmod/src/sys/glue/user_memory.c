// SPDX-License-Identifier: GPL-2.0
/* For context.rs: every read of the interrupted task's memory. */

/* A special entry is of a PFN mapping, which may be anything. MMIO with a struct page is uncached. */
#define sysprof_maps_ram(level, entry) (!level##_special(entry) && sysprof_arch_is_cacheable(level##_val(entry)))

/*
 * Where the run of present, ordinary memory from `address` ends: at `end` or in the same page table.
 * Reading a device's memory can have side effects, and on arm64 an external abort is a panic.
 *
 * Interrupts are off, so as in fast GUP no page table is freed under the walk. Unlike a lookup of the
 * VMA, it also works while the mappings are being changed.
 */
static inline unsigned long sysprof_ram_end(struct mm_struct *mm, unsigned long address, unsigned long end)
{
	pgd_t *pgdp = pgd_offset(mm, address), pgd = pgdp_get(pgdp);
	p4d_t *p4dp, p4d;
	pud_t *pudp, pud;
	pmd_t pmd;
	pte_t *ptep;

	if (pgd_none(pgd))
		return address;
	p4dp = p4d_offset_lockless(pgdp, pgd, address);
	p4d = p4dp_get(p4dp);
	if (!p4d_present(p4d))
		return address;
	pudp = pud_offset_lockless(p4dp, p4d, address);
	pud = pudp_get(pudp);
	if (!pud_present(pud))
		return address;
	if (pud_leaf(pud))
		return sysprof_maps_ram(pud, pud) ? pud_addr_end(address, end) : address;
	pmd = pmdp_get_lockless(pmd_offset_lockless(pudp, pud, address));
	if (!pmd_present(pmd))
		return address;
	end = pmd_addr_end(address, end);
	if (pmd_leaf(pmd))
		return sysprof_maps_ram(pmd, pmd) ? end : address;
	for (ptep = pte_offset_kernel(&pmd, address); address < end; ptep++) {
		/* arm64's accessors would also gather the access bits of a whole contiguous range. */
		const pte_t pte = READ_ONCE(*ptep);

		if (!pte_present(pte) || !(sysprof_maps_ram(pte, pte) || is_zero_pfn(pte_pfn(pte))))
			return address;
		address = (address & PAGE_MASK) + PAGE_SIZE;
	}
	return end;
}

/* Returns the bytes copied: all that lie before the first page that is absent or is not RAM. */
unsigned long sysprof_copy_from_user(void *to, unsigned long from, unsigned long size)
{
	const unsigned long limit = TASK_SIZE_MAX;
	struct mm_struct *mm = current->mm;
	unsigned long start, end, checked;

	from = sysprof_arch_untagged(from);
	if (from >= limit || !mm)
		return 0;
	/* A range that reaches past the user's half would be refused whole. */
	end = from + min(size, limit - from);
	checked = from;
	do {
		start = checked;
		checked = sysprof_ram_end(mm, start, end);
	} while (checked != start && checked != end);
	return checked == from ? 0 : sysprof_arch_copy(to, from, checked - from);
}
