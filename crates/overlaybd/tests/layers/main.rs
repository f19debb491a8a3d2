//! Tests of the public interface, in one binary so that they link once.

#![cfg(test)]

mod damage;
mod faults;
mod model;
mod page_cache;
mod samples;
mod support;
mod writing;
