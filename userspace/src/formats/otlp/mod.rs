//! Exports the OTLP profiles signal, as defined in opentelemetry-proto 1.10 and 1.11. The signal is
//! not stable yet, and earlier releases number some fields differently.

mod dictionary;
pub mod messages;
mod write;

use prost::Message;
pub use write::{push_request, request};

pub const PATH: &str = "/v1development/profiles";

pub fn is_response(body: &[u8]) -> bool {
    messages::Response::decode(body).is_ok()
}

/// Returns the rejected-profile count and error message of a partial-success response.
pub fn rejected(body: &[u8]) -> Option<(i64, String)> {
    let partial = messages::Response::decode(body).ok()?.partial_success?;
    (partial.rejected_profiles > 0).then_some((partial.rejected_profiles, partial.error_message))
}

pub fn status_message(body: &[u8]) -> Option<String> {
    let status = messages::Status::decode(body).ok()?;
    Some(status.message).filter(|message| !message.is_empty())
}
