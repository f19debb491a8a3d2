//! The schema and its queries.
