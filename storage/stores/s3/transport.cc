#include "shardkeep/storage/stores/s3/transport.h"

#include <aws/auth/credentials.h>
#include <aws/common/uri.h>
#include <aws/http/connection.h>
#include <aws/http/request_response.h>
#include <aws/io/retry_strategy.h>
#include <aws/io/tls_channel_handler.h>
#include <aws/s3/s3_client.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/stores/s3/aws.h"

namespace shardkeep::s3 {
namespace {

constexpr uint32_t kConnectMilliseconds = 3000;
constexpr uint32_t kMostConnections = 256;
// How long credentials that name no expiry are kept, as in the runtime's own chain.
constexpr uint64_t kCredentialsMilliseconds = 15 * 60 * 1000;
// All requests under way learn of an expiry together, and one renewal serves them.
constexpr std::chrono::milliseconds kRenewalPause(500);
// The runtime allows 2.5 connections for each gigabit a second.
constexpr double kGigabits = 100;

// One request, as the runtime's threads see it.
struct Flight {
  static Flight& Of(void* data) { return *static_cast<Flight*>(data); }

  void TakeHeaders(const aws_http_headers* headers) {
    for (size_t i = 0; headers != nullptr && i < aws_http_headers_count(headers); ++i) {
      aws_http_header header{};
      aws_http_headers_get_index(headers, i, &header);
      answer.headers[absl::AsciiStrToLower(std::string(View(header.name)))] = View(header.value);
    }
  }

  static int OnHeaders(aws_s3_meta_request* /*request*/, const aws_http_headers* headers,
                       int /*status*/, void* data) {
    Of(data).TakeHeaders(headers);
    return AWS_OP_SUCCESS;
  }

  static int OnBody(aws_s3_meta_request* /*request*/, const aws_byte_cursor* body,
                    uint64_t /*start*/, void* data) {
    Flight& flight = Of(data);
    const size_t before =
        std::exchange(flight.answer.body_size, flight.answer.body_size + body->len);
    if (flight.into.empty()) {
      flight.answer.body += View(*body);
    } else if (body->len > 0 && flight.answer.body_size <= flight.into.size()) {
      std::memcpy(flight.into.data() + before, body->ptr, body->len);
    }
    return AWS_OP_SUCCESS;
  }

  static void OnFinish(aws_s3_meta_request* /*request*/, const aws_s3_meta_request_result* result,
                       void* data) {
    Flight& flight = Of(data);
    flight.error = result->error_code;
    flight.answer.status = result->response_status;
    flight.TakeHeaders(result->error_response_headers);
    if (result->error_response_body != nullptr) {
      flight.answer.body = View(aws_byte_cursor_from_buf(result->error_response_body));
    }
  }

  // The runtime uses the caller's memory until this callback, so Send waits for it.
  static void OnShutdown(void* data) {
    Flight& flight = Of(data);
    const std::scoped_lock lock(flight.mutex);
    flight.over = true;
    flight.ended.notify_one();
  }

  std::span<std::byte> into;
  Answer answer;
  int error = AWS_ERROR_SUCCESS;
  std::mutex mutex;
  std::condition_variable ended;
  bool over = false;
};

Fault FaultOf(int error) {
  const std::string_view name = aws_error_name(error);
  if (name.starts_with("AWS_AUTH_")) return Fault::kNoCredentials;
  // A TLS error, such as a certificate that is not trusted, means that no connection was made.
  if (name.starts_with("AWS_IO_TLS_")) return Fault::kUnreachable;
  switch (error) {
    case AWS_ERROR_SUCCESS:
    case AWS_ERROR_S3_INVALID_RESPONSE_STATUS:
    case AWS_ERROR_S3_NON_RECOVERABLE_ASYNC_ERROR:
      return Fault::kNone;
    case AWS_IO_DNS_INVALID_NAME:
    case AWS_IO_DNS_NO_ADDRESS_FOR_HOST:
    case AWS_IO_DNS_QUERY_AGAIN:
    case AWS_IO_DNS_QUERY_FAILED:
    case AWS_IO_SOCKET_CONNECTION_REFUSED:
    case AWS_IO_SOCKET_NETWORK_DOWN:
    case AWS_IO_SOCKET_NO_ROUTE_TO_HOST:
    case AWS_IO_SOCKET_TIMEOUT:
      return Fault::kUnreachable;
    case AWS_ERROR_HTTP_CHANNEL_THROUGHPUT_FAILURE:
    case AWS_ERROR_HTTP_CONNECTION_CLOSED:
    case AWS_IO_BROKEN_PIPE:
    case AWS_IO_SOCKET_CLOSED:
      return Fault::kCutOff;
    case AWS_ERROR_INVALID_ARGUMENT:
    case AWS_ERROR_S3_REQUEST_TIME_TOO_SKEWED:
      return Fault::kPermanent;
    default:
      return Fault::kTransient;
  }
}

std::string CauseOf(int error) {
  switch (error) {
    case AWS_ERROR_S3_SLOW_DOWN:
      return "the store is overloaded (503 SlowDown)";
    case AWS_ERROR_S3_INTERNAL_ERROR:
      return "the store failed (InternalError)";
    case AWS_ERROR_HTTP_CHANNEL_THROUGHPUT_FAILURE:
      return "the connection stalled";
    case AWS_ERROR_HTTP_CONNECTION_CLOSED:
    case AWS_IO_BROKEN_PIPE:
    case AWS_IO_SOCKET_CLOSED:
      return "the connection was closed before the answer was complete";
    case AWS_ERROR_S3_REQUEST_TIME_TOO_SKEWED:
      return "this machine's clock is too far from the store's";
    default:
      return absl::StrCat(aws_error_name(error), ", ", aws_error_str(error));
  }
}

using TlsContext = Owned<aws_tls_ctx, aws_tls_ctx_release>;
using Provider = Owned<aws_credentials_provider, aws_credentials_provider_release>;

absl::StatusOr<TlsContext> Trusting(const std::string& bundle) {
  aws_tls_ctx_options rules{};
  aws_tls_ctx_options_init_default_client(&rules, Allocator());
  const Owned<aws_tls_ctx_options, aws_tls_ctx_options_clean_up> rules_owner(&rules);
  if (!bundle.empty() && aws_tls_ctx_options_override_default_trust_store_from_path(
                             &rules, nullptr, bundle.c_str()) != AWS_OP_SUCCESS) {
    return LastError("read the certificates in " + Quoted(bundle));
  }
  TlsContext context(aws_tls_client_ctx_new(Allocator(), &rules));
  if (context == nullptr) return LastError("set up TLS (AWS_CA_BUNDLE names the certificates)");
  return context;
}

Provider CachedFrom(aws_credentials_provider* new_source) {
  const Provider source(new_source);
  if (source == nullptr) return nullptr;
  const aws_credentials_provider_cached_options cache{
      .source = source.get(), .refresh_time_in_milliseconds = kCredentialsMilliseconds};
  return Provider(aws_credentials_provider_new_cached(Allocator(), &cache));
}

// Returns a provider of credentials, or null if their source is absent or incomplete. The runtime's
// own chain of sources goes on to the machine's role whenever one fails, so the chain is used only
// where no other source is named.
Provider NewCredentials(const Settings& settings, const Network& network) {
  if (settings.identity == Identity::kAnonymous) {
    return Provider(aws_credentials_provider_new_anonymous(Allocator(), nullptr));
  }
  if (settings.identity == Identity::kKeys) {
    const aws_credentials_provider_static_options keys{
        .access_key_id = Cursor(settings.access_key),
        .secret_access_key = Cursor(settings.secret_key),
        .session_token = Cursor(settings.session_token)};
    return Provider(aws_credentials_provider_new_static(Allocator(), &keys));
  }
  if (settings.identity == Identity::kProfile) {
    const aws_credentials_provider_profile_options profile{
        .profile_name_override = Cursor(settings.profile),
        .config_file_name_override = Cursor(settings.config_file),
        .credentials_file_name_override = Cursor(settings.credentials_file),
        .bootstrap = network.bootstrap};
    return CachedFrom(aws_credentials_provider_new_profile(Allocator(), &profile));
  }
  if (settings.identity == Identity::kWebIdentity) {
    // The CA bundle is for the store's endpoint, and is not used here: this provider talks to
    // Amazon's token service.
    const absl::StatusOr<TlsContext> context = Trusting("");
    if (!context.ok()) return nullptr;
    const aws_credentials_provider_sts_web_identity_options web{
        .bootstrap = network.bootstrap,
        .tls_ctx = context->get(),
        .profile_name_override = Cursor(settings.profile),
        .region = Cursor(settings.region)};
    return CachedFrom(aws_credentials_provider_new_sts_web_identity(Allocator(), &web));
  }
  const aws_credentials_provider_chain_default_options chain{
      .bootstrap = network.bootstrap,
      .profile_name_override = Cursor(settings.profile),
      .skip_environment_credentials_provider = true};
  return Provider(aws_credentials_provider_new_chain_default(Allocator(), &chain));
}

}  // namespace

absl::Status NoCredentials(const Settings& settings, const std::string& cause) {
  std::string advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE";
  if (settings.identity == Identity::kProfile) {
    advice = "Check the keys, role or process of the profile " + Quoted(settings.profile);
  } else if (settings.identity == Identity::kWebIdentity) {
    advice = "Check AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN";
  }
  return absl::PermissionDeniedError(
      absl::StrCat("no AWS credentials were found. ", advice, " (", cause, ")"));
}

absl::StatusOr<std::unique_ptr<Transport>> Transport::Make(const Settings& settings) {
  SK_ASSIGN_OR_RETURN(const Network network, SharedNetwork());
  std::unique_ptr<Transport> transport(new Transport());
  transport->credentials_ = NewCredentials(settings, network);
  if (transport->credentials_ == nullptr) {
    return NoCredentials(settings, "the source is absent, incomplete or off");
  }

  const bool plain = settings.endpoint.starts_with("http://");
  aws_tls_connection_options tls{};
  const Owned<aws_tls_connection_options, aws_tls_connection_options_clean_up> tls_owner(&tls);
  if (!plain) {
    SK_ASSIGN_OR_RETURN(const TlsContext context, Trusting(settings.ca_bundle));
    aws_tls_connection_options_init_from_ctx(&tls, context.get());
  }

  // One retry is the fewest that the runtime allows. Client::Call has the real retry policy.
  const aws_exponential_backoff_retry_options once{
      .el_group = network.loops, .max_retries = 1, .backoff_scale_factor_ms = 10};
  const Owned<aws_retry_strategy, aws_retry_strategy_release> retries(
      aws_retry_strategy_new_exponential_backoff(Allocator(), &once));
  const aws_http_connection_monitoring_options monitoring{
      .minimum_throughput_bytes_per_second = 1,
      .allowable_throughput_failure_interval_seconds = static_cast<uint32_t>(std::min<int64_t>(
          std::chrono::ceil<std::chrono::seconds>(settings.idle_timeout).count(), INT32_MAX))};
  aws_signing_config_aws signing;
  aws_s3_init_default_signing_config(&signing, Cursor(settings.region),
                                     transport->credentials_.get());
  const aws_s3_client_config config{.max_active_connections_override = kMostConnections,
                                    .region = Cursor(settings.region),
                                    .client_bootstrap = network.bootstrap,
                                    .tls_mode = plain ? AWS_MR_TLS_DISABLED : AWS_MR_TLS_ENABLED,
                                    .tls_connection_options = plain ? nullptr : &tls,
                                    .signing_config = &signing,
                                    .throughput_target_gbps = kGigabits,
                                    .retry_strategy = retries.get(),
                                    .connect_timeout_ms = kConnectMilliseconds,
                                    .monitoring_options = &monitoring};
  transport->client_ = aws_s3_client_new(Allocator(), &config);
  if (transport->client_ == nullptr) return LastError("make a client for S3");
  return transport;
}

Transport::~Transport() { aws_s3_client_release(client_); }

std::shared_ptr<aws_credentials_provider> Transport::Credentials() const {
  const std::scoped_lock lock(mutex_);
  return credentials_;
}

void Transport::ForgetCredentials(const Settings& settings) {
  const absl::StatusOr<Network> network = SharedNetwork();
  const std::scoped_lock lock(mutex_);
  if (!network.ok() || std::chrono::steady_clock::now() < next_renewal_) return;
  // A file of profiles that is being rewritten may give no credentials, and then the old ones stay.
  if (Provider fresh = NewCredentials(settings, *network)) credentials_ = std::move(fresh);
  next_renewal_ = std::chrono::steady_clock::now() + kRenewalPause;
}

Answer Transport::Send(const Request& request, const std::string& origin, const std::string& target,
                       const std::string& region) const {
  const Owned<aws_http_message, aws_http_message_release> message(
      aws_http_message_new_request(Allocator()));
  aws_http_message_set_request_method(message.get(), Cursor(request.method));
  aws_http_message_set_request_path(message.get(), Cursor(target));
  Fields headers = request.headers;
  if (request.method == "PUT" || request.method == "POST") {
    headers["Content-Length"] = absl::StrCat(request.body.size());
  }
  for (const auto& [name, value] : headers) {
    aws_http_message_add_header(message.get(), {Cursor(name), Cursor(value)});
  }
  aws_uri endpoint{};
  const aws_byte_cursor address = Cursor(origin);
  if (aws_uri_init_parse(&endpoint, Allocator(), &address) != AWS_OP_SUCCESS) {
    return {Fault::kPermanent, "the endpoint is invalid"};
  }
  const Owned<aws_uri, aws_uri_clean_up> endpoint_owner(&endpoint);
  const std::shared_ptr<aws_credentials_provider> credentials = Credentials();
  aws_signing_config_aws signing;
  aws_s3_init_default_signing_config(&signing, Cursor(region), credentials.get());

  Flight flight{.into = request.into};
  const aws_s3_meta_request_options options{
      .type = AWS_S3_META_REQUEST_TYPE_DEFAULT,
      .operation_name = Cursor(request.operation),
      .signing_config = &signing,
      .message = message.get(),
      .request_body = aws_byte_cursor_from_array(request.body.data(), request.body.size()),
      .user_data = &flight,
      .headers_callback = Flight::OnHeaders,
      .body_callback = Flight::OnBody,
      .finish_callback = Flight::OnFinish,
      .shutdown_callback = Flight::OnShutdown,
      .endpoint = &endpoint};
  aws_s3_meta_request* const sent = aws_s3_client_make_meta_request(client_, &options);
  if (sent == nullptr) return {Fault::kPermanent, CauseOf(aws_last_error())};
  aws_s3_meta_request_release(sent);
  std::unique_lock lock(flight.mutex);
  flight.ended.wait(lock, [&] { return flight.over; });
  flight.answer.fault = FaultOf(flight.error);
  if (flight.answer.fault != Fault::kNone) flight.answer.cause = CauseOf(flight.error);
  return std::move(flight.answer);
}

}  // namespace shardkeep::s3
