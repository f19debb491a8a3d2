//! Header rules and the egress proxy, as clients give them.
