// SPDX-License-Identifier: GPL-2.0
/* Glue for pages.rs: vmalloc_user() and system memory statistics. */

void *sysprof_vmalloc_user(unsigned long size) { return vmalloc_user(size); }
void sysprof_vfree(void *start) { vfree(start); }
unsigned long sysprof_totalram_pages(void) { return totalram_pages(); }
unsigned long sysprof_available_pages(void) { return si_mem_available(); }
