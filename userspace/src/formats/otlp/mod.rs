//! OpenTelemetry's profiles signal, as releases 1.10 and 1.11 of opentelemetry-proto have it. The
//! signal is not stable yet, and earlier releases number some fields differently.

mod dictionary;
pub mod messages;
mod write;

use prost::Message;
pub use write::{push_request, request};

pub const PATH: &str = "/v1development/profiles";

pub fn is_response(answer: &[u8]) -> bool {
    messages::Response::decode(answer).is_ok()
}

/// From the answer to a request that was accepted: how many profiles were rejected all the same,
/// and why.
pub fn rejected(answer: &[u8]) -> Option<(i64, String)> {
    let partial = messages::Response::decode(answer).ok()?.partial_success?;
    (partial.rejected_profiles > 0).then_some((partial.rejected_profiles, partial.error_message))
}

/// The message in the answer to a request that failed.
pub fn status_message(answer: &[u8]) -> Option<String> {
    let status = messages::Status::decode(answer).ok()?;
    Some(status.message).filter(|message| !message.is_empty())
}
