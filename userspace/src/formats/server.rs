//! What the profile servers' formats share: the service that a sample counts for, and ids.

use sha2::{Digest, Sha256};

use crate::profile::{Info, Profile, Thread};

/// The user's labels that name the service, in OpenTelemetry's spelling and in Pyroscope's.
pub const SERVICE_KEYS: [&str; 2] = ["service.name", "service_name"];

/// The user's label, or else the systemd service, or else the process's name. A scope's name is
/// made up anew for each session or container, so it would make a service of each.
pub fn service_name<'a>(profile: &'a Profile, thread: &'a Thread) -> &'a str {
    let labels = profile.labels_of(thread);
    let of_unit = labels.unit().strip_suffix(".service");
    // A container that is below its runtime's service is no part of that.
    let of_unit = of_unit.filter(|_| labels.container().is_empty());
    // A kernel thread is named after its CPU too, as in `kworker/3:1`.
    let of_process = thread.process.split('/').next();
    let names = SERVICE_KEYS.map(|key| labels.get(key)).into_iter();
    let mut names = names.chain(of_unit).chain(of_process);
    names
        .find(|name| !name.is_empty())
        .unwrap_or("unknown_service")
}

/// A name with only letters, digits and `_`.
pub fn identifier(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// The id of the `number`th profile that is made of a recording, with this total. It is the same
/// each time that a cut is sent, so that a server can tell a repetition.
pub fn profile_id(info: &Info, number: usize, total: u64) -> [u8; 16] {
    let Info {
        host,
        boot_id,
        target,
        duration,
        ..
    } = info;
    let start = info.start_time();
    let digest = Sha256::digest(format!(
        "{host}\n{boot_id}\n{target}\n{start} {duration} {number} {total}"
    ));
    std::array::from_fn(|index| digest[index])
}
