//! The event, the batch format and the CloudEvents codecs.
