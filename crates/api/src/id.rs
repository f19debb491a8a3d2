//! Random identifiers and secrets.

use uuid::Uuid;

/// A sandbox or template ID: 20 lower-case letters and digits, so that it fits a DNS label after a port number.
pub fn short() -> String {
    const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
    random::<20>().iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

/// A sandbox's access token.
pub fn access_token() -> String {
    hex::encode(random::<32>())
}

/// An API key, in the only form that every E2B SDK accepts.
pub fn api_key() -> String {
    format!("e2b_{}", hex::encode(random::<20>()))
}

/// The ID of a snapshot or a blob.
pub fn uuid() -> Uuid {
    Uuid::new_v4()
}

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system provides random bytes");
    bytes
}
