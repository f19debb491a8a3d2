//! E2B's in-guest protocol.
