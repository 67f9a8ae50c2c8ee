//! What every gRPC call passes first: its key is checked, and its message is read within the memory
//! budgets and measured before it is decoded.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::Frame;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_types::{FieldDescriptorProto, FileDescriptorSet};
use tonic::Status;

use super::DESCRIPTORS;
use crate::chat::json::{HEAP_BYTES_PER_VALUE, MAX_JSON_VALUES};
use crate::serve::auth::bearer;
use crate::serve::client::TENANT_METADATA;
use crate::serve::intake::{RequestMemory, holding};
use crate::serve::peer::Peer;
use crate::serve::proto::actorlm::{
    admin_service_server, storage_service_server, tenant_service_server,
};
use crate::serve::request_log::RequestRecord;
use crate::serve::{ApiError, Caller, ErrorKind, ServerState};
use crate::wire::value_count::count_values;

/// A flag and a length come before each message.
const FRAME_HEADER_BYTES: usize = 5;
/// A byte can be a token id, which takes four when it is decoded.
const HEAP_BYTES_PER_BYTE: usize = 5;

/// The project's own services, from their descriptors.
struct Schema {
    /// The type of each method's request, by the method's path.
    requests: HashMap<String, String>,
    fields: HashMap<String, Vec<FieldDescriptorProto>>,
}

static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    let mut schema = Schema {
        requests: HashMap::new(),
        fields: HashMap::new(),
    };
    let descriptors = FileDescriptorSet::decode(DESCRIPTORS).expect("they were just compiled");
    for file in &descriptors.file {
        let package = file.package();
        for message in &file.message_type {
            schema.fields.insert(
                format!(".{package}.{}", message.name()),
                message.field.clone(),
            );
        }
        for service in &file.service {
            for method in &service.method {
                let path = format!("/{package}.{}/{}", service.name(), method.name());
                schema.requests.insert(path, method.input_type().into());
            }
        }
    }
    schema
});

/// Adds the strings, messages and JSON values that decoding would build. It stops where decoding would
/// fail. No message contains its own type, so the recursion is as shallow as the schema.
fn count_parts(mut bytes: &[u8], message_type: &str, count: &mut usize) -> Option<()> {
    let fields = SCHEMA.fields.get(message_type)?;
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        let field = fields.iter().find(|field| field.number() as u32 == number);
        let Some(field) = field.filter(|_| wire_type == WireType::LengthDelimited) else {
            skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?;
            continue;
        };
        let len = decode_varint(&mut bytes).ok()?;
        let value = bytes.split_off(..len as usize)?;
        *count += 1;
        if field.name().contains("json") {
            *count += count_values(value);
        } else {
            count_parts(value, field.type_name(), count);
        }
    }
    Some(())
}

/// Whether a path is that of one of the project's methods, or of a health check.
pub(in crate::serve) fn is_method(path: &str) -> bool {
    SCHEMA.requests.contains_key(path) || path == "/grpc.health.v1.Health/Check"
}

pub(super) async fn gate(
    State(server): State<Arc<ServerState>>,
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
    next: Next,
) -> Response {
    let answered = match SCHEMA.requests.get(request.uri().path()) {
        Some(message_type) => own_call(&server, peer, message_type, request, next).await,
        // Health checks and reflection need no key, so they get none of what clients share.
        None => match peer.keyless_calls.clone().try_acquire_owned() {
            Ok(permit) => Ok(holding(next.run(request).await, permit)),
            Err(_) => Err(ApiError::new(
                ErrorKind::Exhausted,
                "this connection has too many health and reflection calls open",
            )),
        },
    };
    answered.unwrap_or_else(|error| Status::from(error).into_http())
}

async fn own_call(
    server: &Arc<ServerState>,
    peer: Arc<Peer>,
    message_type: &'static str,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (mut head, body) = request.into_parts();
    let service = head.uri.path().split('/').nth(1).unwrap_or_default();
    let is_admin = [
        admin_service_server::SERVICE_NAME,
        storage_service_server::SERVICE_NAME,
        tenant_service_server::SERVICE_NAME,
    ]
    .contains(&service);
    let record = head
        .extensions
        .get::<Arc<RequestRecord>>()
        .expect("every request has one")
        .clone();
    let runtime = if is_admin {
        server.settings.authenticate_admin(bearer(&head.headers))?;
        let tenant = head
            .headers
            .get(TENANT_METADATA)
            .map(|name| String::from_utf8_lossy(name.as_bytes()));
        let tenant = server
            .operator
            .engine
            .tenants()
            .get(tenant.as_deref().unwrap_or(crate::DEFAULT_TENANT))?;
        server.operator.for_tenant(tenant.name())?
    } else {
        let runtime = server.authenticate_client(bearer(&head.headers))?;
        record.set_tenant(runtime.tenant());
        runtime
    };
    let caller = Caller::new(server.clone(), runtime, record);
    head.extensions.insert(caller.clone());

    let (bytes, mut memory) = server
        .intake
        .read(peer.clone(), body, FRAME_HEADER_BYTES)
        .await?;
    // An admin must get through when clients have filled the server.
    let work = match peer.start_work() {
        Err(_) if is_admin => None,
        started => Some(started?),
    };
    let measured = server
        .intake
        .run(bytes.len(), move || measure(bytes, message_type));
    let (bytes, heap_bytes) = caller.handle(measured).await?;
    memory.resize(heap_bytes)?;
    let response = caller
        .handle(next.run(Request::from_parts(head, bytes.into())))
        .await;
    memory.resize(0)?;
    Ok(holding(counting_replies(response, memory), work))
}

/// Returns the body, and the memory that its call may need.
fn measure(mut body: Vec<u8>, message_type: &str) -> Result<(Vec<u8>, usize), ApiError> {
    let mut parts = 0;
    if let Some(([_, len @ ..], message)) = body.split_first_chunk::<FRAME_HEADER_BYTES>() {
        let len = (u32::from_be_bytes(*len) as usize).min(message.len());
        count_parts(&message[..len], message_type, &mut parts);
        // Every call takes one message, and any further ones would be decoded unmeasured.
        body.truncate(FRAME_HEADER_BYTES + len);
    }
    if parts > MAX_JSON_VALUES {
        return Err(ApiError::invalid(format!(
            "the request has {parts} messages, strings and JSON values; it may have at most {MAX_JSON_VALUES}"
        )));
    }
    let heap_bytes = HEAP_BYTES_PER_BYTE * body.len() + HEAP_BYTES_PER_VALUE * parts;
    Ok((body, heap_bytes))
}

/// Charges each reply to the request while it waits for its reader. One that does not fit ends the call.
fn counting_replies(response: Response, mut memory: RequestMemory) -> Response {
    let count = move |frame: Frame<axum::body::Bytes>| match frame
        .data_ref()
        .map(|data| memory.resize(data.len()))
    {
        Some(Err(error)) => {
            let mut trailers = HeaderMap::new();
            let _ = Status::from(error).add_header(&mut trailers);
            Frame::trailers(trailers)
        }
        _ => frame,
    };
    response.map(|body| Body::new(body.map_frame(count)))
}
