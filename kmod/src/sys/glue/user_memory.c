// SPDX-License-Identifier: GPL-2.0
/* Glue for context.rs: all reads of the interrupted task's user memory. */

/*
 * Tests whether a page table entry maps RAM. A special entry is a PFN mapping, which may map a
 * device. Device memory that has a struct page is recognised by being uncached.
 */
#define sysprof_maps_ram(level, entry) (!level##_special(entry) && sysprof_arch_is_cacheable(level##_val(entry)))

/*
 * Returns the end of the present RAM that starts at `address`, limited to `end` and to one page
 * table. Reading device memory can have side effects, and on arm64 an external abort panics.
 *
 * IRQs are disabled, so as in GUP-fast no page table is freed during the walk. Unlike a VMA lookup,
 * this also works while the VMAs are being modified.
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
		/* arm64's ptep_get() would also gather the access bits of a contpte range. */
		const pte_t pte = READ_ONCE(*ptep);

		if (!pte_present(pte) || !(sysprof_maps_ram(pte, pte) || is_zero_pfn(pte_pfn(pte))))
			return address;
		address = (address & PAGE_MASK) + PAGE_SIZE;
	}
	return end;
}

/* Returns the bytes copied, up to the first page that is not present or is not RAM. */
unsigned long sysprof_copy_from_user(void *to, unsigned long from, unsigned long size)
{
	const unsigned long limit = TASK_SIZE_MAX;
	struct mm_struct *mm = current->mm;
	unsigned long start, end, checked;

	from = sysprof_arch_untagged(from);
	if (from >= limit || !mm)
		return 0;
	/* Clip to the user address range, or the entire copy would be rejected. */
	end = from + min(size, limit - from);
	checked = from;
	do {
		start = checked;
		checked = sysprof_ram_end(mm, start, end);
	} while (checked != start && checked != end);
	return checked == from ? 0 : sysprof_arch_copy(to, from, checked - from);
}
