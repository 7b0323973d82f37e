//! Turns S3's error codes into causes and fixes.

use super::address;
use crate::origin::Error;
use crate::origin::refusal::{Advice, Refusal, Signature};

/// The bucket's region, if a wrong one could be the cause.
pub fn region(refusal: &Refusal) -> Option<&str> {
    (refusal.detail("Region", "x-amz-bucket-region"))
        .filter(|region| address::is_region(region))
        .filter(|_| matches!(refusal.status.as_u16(), 301 | 307 | 400 | 403))
}

pub fn blames_credentials(refusal: &Refusal) -> bool {
    match refusal.code.as_str() {
        "ExpiredToken" | "TokenRefreshRequired" | "InvalidToken" => true,
        "InvalidObjectState" | "RequestTimeTooSkewed" => false,
        _ => matches!(refusal.status.as_u16(), 401 | 403),
    }
}

pub fn explain(
    refusal: &Refusal,
    signature: &Signature,
    writing: bool,
    version_ids: bool,
) -> Error {
    use Error::{Permanent, Transient};
    let fix = |fix: &str| refusal.with_fix(signature, fix);
    let advice = Advice {
        credentials: "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or attach a role",
        permissions: match (writing, version_ids) {
            (true, _) => {
                "the permissions s3:PutObject, s3:AbortMultipartUpload and s3:DeleteObject"
            }
            (_, true) => "the permissions s3:ListBucketVersions and s3:GetObjectVersion",
            _ => "the permissions s3:ListBucket and s3:GetObject",
        },
        api: "an S3 API",
    };
    match (refusal.status.as_u16(), refusal.code.as_str()) {
        (_, "NoSuchKey") => Error::stale("was deleted"),
        (_, "NoSuchVersion") => Error::version_gone(),
        (_, "NoSuchBucket") => Permanent(fix("check the bucket's name and the endpoint")),
        (_, "RequestTimeTooSkewed") => refusal.skew(signature),
        (_, "ExpiredToken" | "TokenRefreshRequired") => Transient(fix("renew the AWS credentials")),
        (_, "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken" | "InvalidTokenId") => {
            Permanent(fix(
                "check the credentials (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and \
                 AWS_SESSION_TOKEN, or AWS_PROFILE)",
            ))
        }
        (_, "SlowDown") => Transient(fix("the store is limiting requests; try later")),
        (_, "RequestTimeout" | "ConditionalRequestConflict") => {
            Transient(fix("check the store's health"))
        }
        (_, "XAmzContentSHA256Mismatch" | "IncompleteBody") => {
            Transient(fix("the upload was damaged on the way; check the network"))
        }
        (501, _) if writing => Permanent(fix(
            "if the store lacks conditional writes, allow overwriting",
        )),
        (501, _) if version_ids => {
            Permanent(fix("the store has no versions; remove `version_ids`"))
        }
        (300..=399, _) | (_, "AuthorizationHeaderMalformed") => {
            Permanent(fix("set `region` and `endpoint` to the bucket's own"))
        }
        _ => refusal.explain(signature, &advice),
    }
}
