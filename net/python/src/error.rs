//! The SDK's errors as the exceptions of `weirline.errors`. Making one needs no GIL.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use weirline_client::{Error, PublishError, RequestError};

mod raised {
    pyo3::import_exception!(weirline.errors, Error);
    pyo3::import_exception!(weirline.errors, Rejected);
    pyo3::import_exception!(weirline.errors, OutcomeUnknown);
    pyo3::import_exception!(weirline.errors, NoReply);
}

fn arguments(error: &Error) -> (String, &'static str) {
    let code = match error {
        Error::Server(failure) => failure.code.name(),
        Error::Unreachable(_) => "unreachable",
        Error::Timeout(_) => "timeout",
        Error::Options(_) => "invalid_option",
        Error::InvalidEvent(_) => "invalid_event",
        Error::Closed => "closed",
        _ => "protocol",
    };
    (error.to_string(), code)
}

pub fn general(error: Error) -> PyErr {
    raised::Error::new_err(arguments(&error))
}

pub fn of_publish(error: PublishError) -> PyErr {
    match error {
        PublishError::Rejected(cause) => rejected(cause),
        PublishError::Unknown(cause) => raised::OutcomeUnknown::new_err(arguments(&cause)),
    }
}

pub fn rejected(cause: Error) -> PyErr {
    raised::Rejected::new_err(arguments(&cause))
}

pub fn of_request(error: RequestError) -> PyErr {
    match error {
        RequestError::Publish(error) => of_publish(error),
        RequestError::Unanswered(cause) => raised::NoReply::new_err(arguments(&cause)),
    }
}

pub fn forked() -> PyErr {
    let detail = "this was made before the process forked, and its connections stayed with the parent; \
                  make a new client in the child";
    raised::Error::new_err((detail, "forked"))
}

/// More than a year counts as a year, so that it can be added to any instant.
pub fn seconds(name: &str, value: f64) -> PyResult<Duration> {
    const A_YEAR: f64 = 365.0 * 24.0 * 3600.0;
    if value >= 0.0 {
        return Ok(Duration::from_secs_f64(value.min(A_YEAR)));
    }
    Err(PyValueError::new_err(format!("{name} must be zero or more seconds, not {value}")))
}
