//! Typed clients of the API and the guest agent.
