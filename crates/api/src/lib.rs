//! The vocabulary that every part of skeg shares.
