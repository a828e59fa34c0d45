// SPDX-License-Identifier: GPL-2.0

//! Registers a misc device and a `/proc` file whose file operations call a Rust type.
//!
//! The `kernel` crate's `MiscDevice` is not used because it has no `poll` and no fault handler.

use core::marker::PhantomData;
use core::ptr;

use kernel::bindings::{self, file, inode};
use kernel::error::to_result;
use kernel::mm::virt::VmaNew;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::types::Opaque;
use kernel::uaccess::{UserSlice, UserSliceWriter};

use super::pages::Page;
use super::waker::Waker;
use super::Handle;

const MODE: u16 = 0o600;

unsafe extern "C" {
    fn sysprof_vma_pgoff(vma: *mut c_void) -> usize;
    fn sysprof_vma_set_ops(vma: *mut c_void, ops: *const c_void);
    fn sysprof_fault_file(fault: *mut c_void) -> *mut c_void;
    fn sysprof_fault_pgoff(fault: *mut c_void) -> usize;
    fn sysprof_fault_set_page(fault: *mut c_void, address: *const c_void);
    safe fn sysprof_this_module() -> *mut c_void;
    safe fn sysprof_module_get() -> bool;
    fn sysprof_module_put();
    fn sysprof_proc_create(name: *const c_char, mode: u16, fops: *const c_void) -> *mut c_void;
    fn sysprof_proc_remove(entry: *mut c_void);
}

/// The state of an open file, and the operations common to the device and the `/proc` file. Dropped
/// on `release`, which comes after the last `munmap`.
pub(crate) trait FileOps: Sized + Send + Sync + 'static {
    fn open(flags: u32) -> Result<Pin<KBox<Self>>>;
    fn read(&self, buffer: UserSliceWriter) -> Result<usize>;
    /// Returns the pollers' wait queue. It must always be the same one, and live as long as `self`.
    fn waker(&self) -> &Waker;
    fn is_ready(&self) -> bool;
}

pub(crate) trait DeviceOps: FileOps {
    fn ioctl(&self, command: u32, argument: UserPtr) -> Result;
    /// Accepts or rejects a new VMA. Called with `mmap_lock` held.
    fn mmap(&self, vma: &VmaNew, first_page: usize) -> Result;
    /// Returns the page at this page offset, or `None` to raise `SIGBUS`.
    fn page(&self, index: usize) -> Option<Page<'_>>;
    fn fdinfo(&self, out: &SeqFile);
}

/// The `file_operations` and `vm_operations_struct` callbacks for `T`.
///
/// Only the kernel may call them, with valid arguments, and (except for `open`) only on a file for
/// which `open` succeeded. The safety comments below rely on this.
struct Ops<T>(PhantomData<T>);

fn status(result: Result) -> c_int {
    result.err().map_or(0, Error::to_errno)
}

impl<T: FileOps> Ops<T> {
    /// # Safety
    ///
    /// `open` succeeded for `file`, which is not released during `'a`.
    unsafe fn state<'a>(file: *mut file) -> &'a T {
        // SAFETY: `open` stored a `KBox<T>` in `private_data`, and only `release` frees it.
        unsafe { &*(*file).private_data.cast() }
    }

    /// # Safety
    ///
    /// See [`Ops`].
    unsafe extern "C" fn open(_: *mut inode, file: *mut file) -> c_int {
        // SAFETY: The file is not shared yet.
        let flags = unsafe { (*file).f_flags };
        status(T::open(flags).map(|state| {
            // SAFETY: The file is not shared yet. The state is never moved out of its box.
            unsafe {
                (*file).private_data = KBox::into_raw(Pin::into_inner_unchecked(state)).cast()
            };
        }))
    }

    /// # Safety
    ///
    /// See [`Ops`].
    unsafe extern "C" fn release(_: *mut inode, file: *mut file) -> c_int {
        // SAFETY: This is the box from `open`, and `release` is the file's last operation.
        drop(unsafe { KBox::<T>::from_raw((*file).private_data.cast()) });
        0
    }

    /// # Safety
    ///
    /// See [`Ops`].
    unsafe extern "C" fn read(file: *mut file, to: *mut c_char, size: usize, _: *mut i64) -> isize {
        let buffer = UserSlice::new(UserPtr::from_ptr(to.cast()), size).writer();
        // SAFETY: The caller holds a reference to the file.
        match unsafe { Self::state(file) }.read(buffer) {
            Ok(bytes) => bytes as isize,
            Err(error) => error.to_errno() as isize,
        }
    }

    /// # Safety
    ///
    /// See [`Ops`].
    unsafe extern "C" fn poll(file: *mut file, table: *mut bindings::poll_table) -> c_uint {
        // SAFETY: The caller holds a reference to the file.
        let state = unsafe { Self::state(file) };
        // SAFETY: These are `poll`'s arguments, and the waker lives until `release`. Joining the
        // wait queue before checking readiness avoids a lost wake-up.
        unsafe { state.waker().poll_wait(file, table) };
        if state.is_ready() {
            bindings::POLLIN | bindings::POLLRDNORM
        } else {
            0
        }
    }

    /// Takes a module reference. `proc_ops` has no `owner`, so `rmmod` could otherwise release the
    /// file while it is being polled.
    ///
    /// # Safety
    ///
    /// See [`Ops`].
    unsafe extern "C" fn open_holding_module(inode: *mut inode, file: *mut file) -> c_int {
        if !sysprof_module_get() {
            return ENODEV.to_errno();
        }
        // SAFETY: The arguments are passed on unchanged.
        let status = unsafe { Self::open(inode, file) };
        if status != 0 {
            // SAFETY: The reference was taken above. `proc_remove` waits for this call to return.
            unsafe { sysprof_module_put() };
        }
        status
    }

    /// # Safety
    ///
    /// See [`Ops`].
    unsafe extern "C" fn release_holding_module(inode: *mut inode, file: *mut file) -> c_int {
        // SAFETY: The arguments are passed on unchanged, and the reference is the one that
        // `open_holding_module` took. `proc_remove` waits for this call to return.
        unsafe {
            Self::release(inode, file);
            sysprof_module_put();
        }
        0
    }

    fn operations() -> bindings::file_operations {
        bindings::file_operations {
            owner: sysprof_this_module().cast(),
            open: Some(Self::open),
            release: Some(Self::release),
            read: Some(Self::read),
            poll: Some(Self::poll),
            llseek: Some(bindings::noop_llseek),
            ..pin_init::zeroed()
        }
    }
}

impl<T: DeviceOps> Ops<T> {
    const VM_OPERATIONS: &'static bindings::vm_operations_struct =
        &bindings::vm_operations_struct {
            fault: Some(Self::fault),
            ..pin_init::zeroed()
        };

    /// # Safety
    ///
    /// See [`Ops`].
    unsafe extern "C" fn ioctl(file: *mut file, command: c_uint, argument: usize) -> c_long {
        // SAFETY: The caller holds a reference to the file.
        status(unsafe { Self::state(file) }.ioctl(command, UserPtr::from_addr(argument))) as c_long
    }

    /// # Safety
    ///
    /// See [`Ops`].
    unsafe extern "C" fn mmap(file: *mut file, vma: *mut bindings::vm_area_struct) -> c_int {
        // SAFETY: The caller holds the file, and the VMA is still being set up. The operations are
        // static, and the VMA pins the file, which pins the module.
        unsafe {
            sysprof_vma_set_ops(vma.cast(), ptr::from_ref(Self::VM_OPERATIONS).cast());
            status(Self::state(file).mmap(VmaNew::from_raw(vma), sysprof_vma_pgoff(vma.cast())))
        }
    }

    /// # Safety
    ///
    /// See [`Ops`].
    unsafe extern "C" fn fault(fault: *mut bindings::vm_fault) -> bindings::vm_fault_t {
        let fault = fault.cast();
        // SAFETY: The fault is in a VMA that `mmap` accepted, and the VMA pins its file.
        let page = unsafe {
            Self::state(sysprof_fault_file(fault).cast()).page(sysprof_fault_pgoff(fault))
        };
        let Some(Page(first_word)) = page else {
            return bindings::vm_fault_reason_VM_FAULT_SIGBUS;
        };
        // SAFETY: A `Page` points into a `vmalloc_user` allocation.
        unsafe { sysprof_fault_set_page(fault, ptr::from_ref(first_word).cast()) };
        0
    }

    /// # Safety
    ///
    /// See [`Ops`].
    unsafe extern "C" fn fdinfo(out: *mut bindings::seq_file, file: *mut file) {
        // SAFETY: The caller holds the file, and has exclusive access to `out`.
        unsafe { Self::state(file).fdinfo(SeqFile::from_raw(out)) };
    }
}

struct Registration {
    misc: Opaque<bindings::miscdevice>,
    operations: bindings::file_operations,
}

/// # Invariants
///
/// `misc` is registered, with `operations` as its `fops`.
pub(crate) struct MiscDevice(KBox<Registration>);

// SAFETY: A misc device may be deregistered from any thread.
unsafe impl Send for MiscDevice {}
// SAFETY: The type has no `&self` methods.
unsafe impl Sync for MiscDevice {}

impl MiscDevice {
    pub(crate) fn register<T: DeviceOps>(name: &'static CStr) -> Result<Self> {
        let operations = bindings::file_operations {
            unlocked_ioctl: Some(Ops::<T>::ioctl),
            // The ioctl arguments have the same layout for 32-bit and 64-bit callers.
            compat_ioctl: Some(Ops::<T>::ioctl),
            mmap: Some(Ops::<T>::mmap),
            show_fdinfo: Some(Ops::<T>::fdinfo),
            ..Ops::<T>::operations()
        };
        let registration = KBox::new(
            Registration {
                misc: Opaque::zeroed(),
                operations,
            },
            GFP_KERNEL,
        )?;
        let misc = registration.misc.get();
        // SAFETY: The struct is not shared yet. The box lives until deregistration, and open files,
        // which use `operations`, pin the module and therefore the box.
        to_result(unsafe {
            (*misc).minor = bindings::MISC_DYNAMIC_MINOR as c_int;
            (*misc).name = name.as_char_ptr();
            (*misc).mode = MODE;
            (*misc).fops = &raw const registration.operations;
            bindings::misc_register(misc)
        })?;
        // INVARIANT: Registration succeeded.
        Ok(Self(registration))
    }
}

impl Drop for MiscDevice {
    fn drop(&mut self) {
        // SAFETY: The device is registered by the invariant.
        unsafe { bindings::misc_deregister(self.0.misc.get()) };
    }
}

/// # Invariants
///
/// The handle is a `proc_dir_entry` that this value created and has not removed.
pub(crate) struct ProcFile(Handle);

impl ProcFile {
    pub(crate) fn register<T: FileOps>(name: &'static CStr) -> Result<Self> {
        let operations = bindings::file_operations {
            open: Some(Ops::<T>::open_holding_module),
            release: Some(Ops::<T>::release_holding_module),
            ..Ops::<T>::operations()
        };
        // SAFETY: The name and the operations are copied before the call returns.
        let entry = unsafe {
            sysprof_proc_create(name.as_char_ptr(), MODE, ptr::from_ref(&operations).cast())
        };
        // INVARIANT: `Handle::new` rejects null.
        Handle::new(entry, ENOMEM).map(Self)
    }
}

impl Drop for ProcFile {
    fn drop(&mut self) {
        // SAFETY: `self` owns the entry by the invariant.
        unsafe { sysprof_proc_remove(self.0.as_ptr()) };
    }
}
