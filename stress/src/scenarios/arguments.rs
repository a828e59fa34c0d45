//! Fuzzes the arguments of `ioctl`, `mmap` and `read`, mostly with nearly valid values.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use libc::{E2BIG, EACCES, EAGAIN, EBADF, EBUSY, EDQUOT, EFAULT, EINVAL, EMSGSIZE, ENOENT, ENOMEM};
use libc::{ENOTTY, EOPNOTSUPP, EOVERFLOW, EPERM, EPROTO, ESRCH, PROT_EXEC, PROT_WRITE};
use sysprof_abi as abi;

use crate::session::{self, DEVICE, PROC_FILE, Settings, TRACE_BYTES, errno};
use crate::sys::memory::{PAGE, Region};
use crate::sys::{self, UserPtr};
use crate::{Run, kernel};

fn edge_value(random: &mut Rng) -> u64 {
    match random.u8(..4) {
        0 => random.u64(..12),
        1 => (1u64 << random.u32(..64)).wrapping_add_signed(random.i64(-1..=1)),
        2 => random.u64(..9).wrapping_neg(),
        _ => random.u64(..),
    }
}

fn random_pointer<'a>(random: &mut Rng, buffer: &'a Region) -> UserPtr<'a> {
    match random.u8(..8) {
        0 => UserPtr::NULL,
        1 => UserPtr::outside_user_space(edge_value(random)),
        2 => UserPtr::inside(buffer, buffer.bytes() - random.usize(..300)),
        _ => UserPtr::inside(buffer, 0),
    }
}

#[track_caller]
fn assert_ok_or(status: i32, expected: &[i32]) -> bool {
    assert!(status == 0 || expected.contains(&status), "error {status}");
    status == 0
}

fn configure(file: &File, random: &mut Rng, buffer: &Region) -> bool {
    let settings = Settings::random(random);
    let mut config = settings.config();
    if random.u8(..4) == 0 {
        (config.cpu_mask, config.cpu_mask_bytes) = (buffer.address(), random.u32(..4));
    }
    let mut words = sys::config_words(config);
    for _ in 0..random.u8(..4) {
        // Mostly corrupt the first 12 words, which hold the fields in use.
        let n_words = if random.u8(..4) == 0 { 32 } else { 12 };
        let word = &mut words[random.usize(..n_words)];
        *word = match random.u8(..3) {
            0 => edge_value(random),
            1 => (*word & 0xffff_ffff) | (edge_value(random) << 32),
            _ => (*word & !0xffff_ffff) | (edge_value(random) & 0xffff_ffff),
        };
    }
    buffer.fill(words);
    let result = sys::ioctl(file, abi::IOCTL_CONFIGURE, random_pointer(random, buffer));
    let expected = [EPROTO, E2BIG, EINVAL, EFAULT, EBUSY, EBADF, ESRCH, ENOMEM];
    assert_ok_or(errno(result), &expected)
}

fn map(file: &File, random: &mut Rng, proc_mem: &File) -> bool {
    let offset = match random.u8(..4) {
        0 => edge_value(random) & !(PAGE as u64 - 1),
        1 => (random.usize(..2000) * PAGE) as u64,
        _ => 0,
    };
    let bytes =
        [random.usize(1..3 << 20), edge_value(random) as usize][usize::from(random.u8(..5) == 0)];
    let prot = [libc::PROT_READ, random.i32(0..8)][random.usize(..2)];
    let extra = [0, libc::MAP_POPULATE, libc::MAP_LOCKED, libc::MAP_GROWSDOWN];
    let mut flags = random.i32(1..=3);
    if bytes < 3 << 20 {
        flags |= extra[random.usize(..4)];
    }
    let mut region = match Region::of_file(file, offset, bytes, prot, flags) {
        Ok(region) => region,
        error => {
            let expected = [EINVAL, EPERM, EACCES, ENOMEM, EOVERFLOW, EOPNOTSUPP, EAGAIN];
            return assert_ok_or(errno(error), &expected);
        }
    };
    assert_eq!(prot & (PROT_WRITE | PROT_EXEC), 0);
    for forbidden in [PROT_WRITE, PROT_EXEC] {
        assert!(region.protect(libc::PROT_READ | forbidden).is_err());
    }
    // Through `/proc/self/mem`, a missing page gives an error, not `SIGBUS`, and writes are forced.
    let address = region.address() + random.u64(..bytes as u64);
    let _ = proc_mem.read_at(&mut [0], address);
    assert!(proc_mem.write_at(&[1], region.address()).is_err());
    if bytes < 3 << 20 {
        let _ = region.advise(random.i32(0..26));
        let _ = region.lock();
        let _ = region.resize(random.usize(1..3 << 20));
    }
    true
}

pub fn random(run: &Run) -> String {
    let (files, mut random) = (run.size(20, 150), run.random(0));
    let (random, buffer) = (&mut random, Region::populated(2));
    let proc_mem = kernel::open_read_write("/proc/self/mem").unwrap();
    let proc_file = File::open(PROC_FILE).unwrap();
    let (mut calls, mut configured, mut mapped) = (0, 0, 0);
    for _ in 0..files {
        let file = File::options().read(true).write(random.bool()).open(DEVICE);
        let file = file.unwrap();
        let (mut times_configured, may_map_first) = (0, random.u8(..4) == 0);
        for _ in 0..40 {
            calls += 1;
            match random.u8(..8) {
                0..=2 => times_configured += u32::from(configure(&file, random, &buffer)),
                3 => {
                    let request = [
                        0xd502,
                        random.u32(0xd502..0xd508),
                        edge_value(random) as u32 | 1 << 16,
                    ];
                    let request = request[random.usize(..3)];
                    let result = sys::ioctl(
                        &file,
                        request,
                        UserPtr::outside_user_space(edge_value(random)),
                    );
                    let expected = [ENOTTY, EINVAL, ENOENT, EOPNOTSUPP, EDQUOT, ESRCH, EFAULT];
                    assert_ok_or(errno(result), &expected);
                }
                4 | 5 if may_map_first || times_configured > 0 => {
                    mapped += u32::from(map(&file, random, &proc_mem));
                }
                6 => match sys::read(
                    &file,
                    random_pointer(random, &buffer),
                    edge_value(random) as usize,
                ) {
                    Ok(bytes) => assert_eq!(bytes, 0),
                    error => _ = assert_ok_or(errno(error), &[EFAULT, EINVAL]),
                },
                _ => {
                    let bytes = [TRACE_BYTES, edge_value(random) as usize][random.usize(..2)];
                    match sys::read(&proc_file, random_pointer(random, &buffer), bytes) {
                        Ok(bytes) => assert_eq!(bytes, TRACE_BYTES),
                        error => {
                            _ = assert_ok_or(errno(error), &[EFAULT, EINVAL, EAGAIN, EMSGSIZE])
                        }
                    }
                    sys::poll(file.as_raw_fd(), 0);
                }
            }
        }
        let is_configured = session::fdinfo(&file).contains("configured");
        assert_eq!(times_configured, u32::from(is_configured));
        configured += times_configured;
    }
    assert!(configured > 0 && mapped > 0, "no call was valid");
    drop(proc_file);
    session::assert_no_quota_leaked();
    format!("{calls} calls; {configured} configurations and {mapped} mappings accepted")
}
