// SPDX-License-Identifier: GPL-2.0

//! A misc device and a file in `/proc`, each with the operations of a Rust type.
//!
//! The `kernel` crate's `MiscDevice` has no `poll` and no fault handler, so the tables are ours.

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

/// An open file. It is dropped at the last release, after the last mapping is gone.
pub(crate) trait Readable: Sized + Send + Sync + 'static {
    /// `flags` are those of `open(2)`.
    fn open(flags: u32) -> Result<Pin<KBox<Self>>>;
    fn read(&self, buffer: UserSliceWriter) -> Result<usize>;
    /// What pollers wait on: always the same one, alive as long as `self`.
    fn waker(&self) -> &Waker;
    fn is_ready(&self) -> bool;
}

/// An open device.
pub(crate) trait Device: Readable {
    fn ioctl(&self, command: u32, argument: UserPtr) -> Result;
    /// Accepts or refuses a mapping. `mmap_lock` is held.
    fn mmap(&self, vma: &VmaNew, first_page: usize) -> Result;
    /// The page at this offset, or none for `SIGBUS`.
    fn page(&self, index: usize) -> Option<Page<'_>>;
    fn fdinfo(&self, out: &SeqFile);
}

/// The C entry points for `T`.
///
/// Each is only for the kernel to call, with the arguments that its table promises, and each but
/// `open` on a file that `open` has accepted. The safety comments below rely on that.
struct Entry<T>(PhantomData<T>);

fn status(result: Result) -> c_int {
    result.err().map_or(0, Error::to_errno)
}

impl<T: Readable> Entry<T> {
    /// # Safety
    ///
    /// `file` was accepted by `open` and is not released during `'a`.
    unsafe fn state<'a>(file: *mut file) -> &'a T {
        // SAFETY: `open` put a box of `T` there, which only `release` frees.
        unsafe { &*(*file).private_data.cast() }
    }

    /// # Safety
    ///
    /// See [`Entry`].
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
    /// See [`Entry`].
    unsafe extern "C" fn release(_: *mut inode, file: *mut file) -> c_int {
        // SAFETY: This is the box from `open`, and no other operation can come any more.
        drop(unsafe { KBox::<T>::from_raw((*file).private_data.cast()) });
        0
    }

    /// # Safety
    ///
    /// See [`Entry`].
    unsafe extern "C" fn read(file: *mut file, to: *mut c_char, size: usize, _: *mut i64) -> isize {
        let buffer = UserSlice::new(UserPtr::from_ptr(to.cast()), size).writer();
        // SAFETY: The caller holds the file.
        match unsafe { Self::state(file) }.read(buffer) {
            Ok(bytes) => bytes as isize,
            Err(error) => error.to_errno() as isize,
        }
    }

    /// # Safety
    ///
    /// See [`Entry`].
    unsafe extern "C" fn poll(file: *mut file, table: *mut bindings::poll_table) -> c_uint {
        // SAFETY: The caller holds the file.
        let state = unsafe { Self::state(file) };
        // SAFETY: These are `poll`'s arguments, and the waker lives until the release. Joining the
        // queue before looking means that no wake-up falls between the two.
        unsafe { state.waker().poll_wait(file, table) };
        if state.is_ready() {
            bindings::POLLIN | bindings::POLLRDNORM
        } else {
            0
        }
    }

    /// A file in `/proc` has no owner, so it holds the module itself: otherwise `rmmod` would
    /// release it under its pollers.
    ///
    /// # Safety
    ///
    /// See [`Entry`].
    unsafe extern "C" fn open_holding_module(inode: *mut inode, file: *mut file) -> c_int {
        if !sysprof_module_get() {
            return ENODEV.to_errno();
        }
        // SAFETY: The arguments are passed on unchanged.
        let status = unsafe { Self::open(inode, file) };
        if status != 0 {
            // SAFETY: The reference is from above. `proc_remove` waits for this call to return.
            unsafe { sysprof_module_put() };
        }
        status
    }

    /// # Safety
    ///
    /// See [`Entry`].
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

impl<T: Device> Entry<T> {
    const VM_OPERATIONS: &'static bindings::vm_operations_struct =
        &bindings::vm_operations_struct {
            fault: Some(Self::fault),
            ..pin_init::zeroed()
        };

    /// # Safety
    ///
    /// See [`Entry`].
    unsafe extern "C" fn ioctl(file: *mut file, command: c_uint, argument: usize) -> c_long {
        // SAFETY: The caller holds the file.
        status(unsafe { Self::state(file) }.ioctl(command, UserPtr::from_addr(argument))) as c_long
    }

    /// # Safety
    ///
    /// See [`Entry`].
    unsafe extern "C" fn mmap(file: *mut file, vma: *mut bindings::vm_area_struct) -> c_int {
        // SAFETY: The caller holds the file, and the area is being set up. The table is static, and
        // the area holds the file, which holds the module.
        unsafe {
            sysprof_vma_set_ops(vma.cast(), ptr::from_ref(Self::VM_OPERATIONS).cast());
            status(Self::state(file).mmap(VmaNew::from_raw(vma), sysprof_vma_pgoff(vma.cast())))
        }
    }

    /// # Safety
    ///
    /// See [`Entry`].
    unsafe extern "C" fn fault(fault: *mut bindings::vm_fault) -> bindings::vm_fault_t {
        let fault = fault.cast();
        // SAFETY: The fault is in an area that `mmap` accepted, which holds its file.
        let page = unsafe {
            Self::state(sysprof_fault_file(fault).cast()).page(sysprof_fault_pgoff(fault))
        };
        let Some(Page(first_word)) = page else {
            return bindings::vm_fault_reason_VM_FAULT_SIGBUS;
        };
        // SAFETY: A `Page` lies in memory from `vmalloc_user`.
        unsafe { sysprof_fault_set_page(fault, ptr::from_ref(first_word).cast()) };
        0
    }

    /// # Safety
    ///
    /// See [`Entry`].
    unsafe extern "C" fn fdinfo(out: *mut bindings::seq_file, file: *mut file) {
        // SAFETY: The caller holds the file, and has `out` to itself.
        unsafe { Self::state(file).fdinfo(SeqFile::from_raw(out)) };
    }
}

struct Tables {
    misc: Opaque<bindings::miscdevice>,
    operations: bindings::file_operations,
}

/// # Invariants
///
/// `misc` is registered, with `operations` as its table.
pub(crate) struct MiscDevice(KBox<Tables>);

// SAFETY: A misc device may be deregistered from any thread.
unsafe impl Send for MiscDevice {}
// SAFETY: Nothing can be done through a shared reference.
unsafe impl Sync for MiscDevice {}

impl MiscDevice {
    pub(crate) fn register<T: Device>(name: &'static CStr) -> Result<Self> {
        let operations = bindings::file_operations {
            unlocked_ioctl: Some(Entry::<T>::ioctl),
            // The argument has one layout for 32-bit and 64-bit callers.
            compat_ioctl: Some(Entry::<T>::ioctl),
            mmap: Some(Entry::<T>::mmap),
            show_fdinfo: Some(Entry::<T>::fdinfo),
            ..Entry::<T>::operations()
        };
        let tables = KBox::new(
            Tables {
                misc: Opaque::zeroed(),
                operations,
            },
            GFP_KERNEL,
        )?;
        let misc = tables.misc.get();
        // SAFETY: Nobody else knows the structure yet. The box stays until it is deregistered, and
        // open files, which use `operations`, keep the module and so the box.
        to_result(unsafe {
            (*misc).minor = bindings::MISC_DYNAMIC_MINOR as c_int;
            (*misc).name = name.as_char_ptr();
            (*misc).mode = MODE;
            (*misc).fops = &raw const tables.operations;
            bindings::misc_register(misc)
        })?;
        // INVARIANT: It is registered.
        Ok(Self(tables))
    }
}

impl Drop for MiscDevice {
    fn drop(&mut self) {
        // SAFETY: It is registered by the invariant.
        unsafe { bindings::misc_deregister(self.0.misc.get()) };
    }
}

/// The module's one file in `/proc`.
///
/// # Invariants
///
/// The handle is an entry that this value created and has not removed.
pub(crate) struct ProcFile(Handle);

impl ProcFile {
    pub(crate) fn register<T: Readable>(name: &'static CStr) -> Result<Self> {
        let operations = bindings::file_operations {
            open: Some(Entry::<T>::open_holding_module),
            release: Some(Entry::<T>::release_holding_module),
            ..Entry::<T>::operations()
        };
        // SAFETY: The name and the operations are copied before the call returns.
        let entry = unsafe {
            sysprof_proc_create(name.as_char_ptr(), MODE, ptr::from_ref(&operations).cast())
        };
        // INVARIANT: `Handle::new` refuses a failure.
        Handle::new(entry, ENOMEM).map(Self)
    }
}

impl Drop for ProcFile {
    fn drop(&mut self) {
        // SAFETY: The entry is ours by the invariant.
        unsafe { sysprof_proc_remove(self.0.as_ptr()) };
    }
}
