// SPDX-License-Identifier: GPL-2.0
/*
 * /dev/sysprof-test: mocks of a device's memory and for a KVM vCPU.
 *
 * mmap() maps a page of RAM in one of the ways that drivers map MMIO: as a PFN mapping at offset 0,
 * and as an uncached page with a `struct page` at any other offset. write() spins for one tick with
 * PF_VCPU set, like a thread that is running a KVM guest.
 */

#include <linux/delay.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/sched.h>

static struct page *page;

static int test_device_mmap(struct file *file, struct vm_area_struct *vma)
{
	if (vma_pages(vma) != 1)
		return -EINVAL;
	if (!vma->vm_pgoff)
		return remap_pfn_range(vma, vma->vm_start, page_to_pfn(page), PAGE_SIZE, vma->vm_page_prot);
	vma->vm_page_prot = pgprot_noncached(vma->vm_page_prot);
	return vm_insert_page(vma, vma->vm_start, page);
}

static ssize_t test_device_write(struct file *file, const char __user *from, size_t size, loff_t *at)
{
	guard(preempt)();
	current->flags |= PF_VCPU;
	mdelay(jiffies_to_msecs(1));
	current->flags &= ~PF_VCPU;
	return size;
}

static const struct file_operations operations = {
	.owner = THIS_MODULE,
	.mmap = test_device_mmap,
	.write = test_device_write,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "sysprof-test",
	.fops = &operations,
};

/* There is no exit function: the module stays until the guest powers off. */
static int __init test_device_init(void)
{
	int error;

	page = alloc_page(GFP_KERNEL | __GFP_ZERO);
	if (!page)
		return -ENOMEM;
	error = misc_register(&device);
	if (error)
		__free_page(page);
	return error;
}
module_init(test_device_init);

MODULE_DESCRIPTION("Stand-ins for device memory and a vCPU, for sysprof's tests");
MODULE_LICENSE("GPL");
