// SPDX-License-Identifier: GPL-2.0
/* Glue for device.rs: VMAs, page faults, module references and the /proc entry. */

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
