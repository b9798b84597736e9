#include "shardkeep/storage/stores/s3/settings.h"

#include <aws/common/string.h>
#include <aws/sdkutils/aws_profile.h>

#include <algorithm>
#include <cstdlib>
#include <regex>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/stores/s3/aws.h"

namespace shardkeep::s3 {
namespace {

using String = Owned<aws_string, aws_string_destroy>;
using Profiles = Owned<aws_profile_collection, aws_profile_collection_release>;

String StringOf(const std::string& text) {
  return String(aws_string_new_from_c_str(Allocator(), text.c_str()));
}

std::string TextOf(const aws_string* text) { return text == nullptr ? "" : aws_string_c_str(text); }

std::string Variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

std::string FirstOf(std::initializer_list<std::string> choices) {
  const auto* found = std::ranges::find_if_not(choices, &std::string::empty);
  return found == choices.end() ? "" : *found;
}

// One profile of the AWS config and credentials files. A file that is absent has no profiles.
class Profile {
 public:
  explicit Profile(const Settings& settings)
      : config_(aws_profile_collection_new_from_file(
            Allocator(), StringOf(settings.config_file).get(), AWS_PST_CONFIG)) {
    const Profiles keys(aws_profile_collection_new_from_file(
        Allocator(), StringOf(settings.credentials_file).get(), AWS_PST_CREDENTIALS));
    merged_.reset(aws_profile_collection_new_from_merge(Allocator(), config_.get(), keys.get()));
    profile_ = Section(merged_, AWS_PROFILE_SECTION_TYPE_PROFILE, settings.profile);
    services_ = Section(config_, AWS_PROFILE_SECTION_TYPE_SERVICES, Get("services"));
  }

  bool exists() const { return profile_ != nullptr; }
  std::string Get(const std::string& name) const {
    const aws_profile_property* property = Property(profile_, name);
    return property == nullptr ? "" : TextOf(aws_profile_property_get_value(property));
  }
  // Returns the setting `name` among those that are indented under "s3 =", or an empty string.
  std::string ForS3(const std::string& name) const {
    for (const aws_profile* section : {services_, profile_}) {
      const aws_profile_property* s3 = Property(section, "s3");
      if (s3 == nullptr) continue;
      const aws_string* value = aws_profile_property_get_sub_property(s3, StringOf(name).get());
      if (value != nullptr) return TextOf(value);
    }
    return "";
  }

 private:
  static const aws_profile* Section(const Profiles& profiles, aws_profile_section_type type,
                                    const std::string& name) {
    if (profiles == nullptr) return nullptr;
    return aws_profile_collection_get_section(profiles.get(), type, StringOf(name).get());
  }
  static const aws_profile_property* Property(const aws_profile* section, const std::string& name) {
    return section == nullptr ? nullptr : aws_profile_get_property(section, StringOf(name).get());
  }

  Profiles config_;
  Profiles merged_;
  const aws_profile* profile_ = nullptr;
  const aws_profile* services_ = nullptr;
};

absl::Status TakeKeys(const S3Options& options, Settings& settings) {
  const bool given = !(options.access_key + options.secret_key + options.session_token).empty();
  if (given && options.anonymous) {
    return absl::InvalidArgumentError("an anonymous S3 store takes no keys");
  }
  if (!given && (options.anonymous || !options.profile.empty())) return absl::OkStatus();
  settings.access_key = given ? options.access_key : Variable("AWS_ACCESS_KEY_ID");
  settings.secret_key = given ? options.secret_key : Variable("AWS_SECRET_ACCESS_KEY");
  settings.session_token = given ? options.session_token : Variable("AWS_SESSION_TOKEN");
  // Keys that were read from a file often end in a newline.
  for (std::string* key : {&settings.access_key, &settings.secret_key, &settings.session_token}) {
    absl::StripAsciiWhitespace(key);
  }
  if (settings.access_key.empty() != settings.secret_key.empty() ||
      (given && settings.access_key.empty())) {
    return absl::InvalidArgumentError(
        given ? "S3 needs both `access_key` and `secret_key`"
              : "S3 needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and only one is set");
  }
  return absl::OkStatus();
}

absl::StatusOr<Identity> IdentityOf(const S3Options& options, const Settings& settings,
                                    const Profile& profile) {
  if (options.anonymous) return Identity::kAnonymous;
  if (!settings.access_key.empty()) return Identity::kKeys;
  for (const char* name : {"aws_access_key_id", "aws_secret_access_key", "credential_process",
                           "role_arn", "web_identity_token_file"}) {
    if (!profile.Get(name).empty()) return Identity::kProfile;
  }
  for (const char* name : {"sso_session", "sso_start_url", "sso_account_id", "login_session"}) {
    if (profile.Get(name).empty()) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "the AWS profile ", Quoted(settings.profile), " signs in with `", name,
        "`, which Shardkeep cannot do. Use another profile that has `credential_process = aws "
        "configure export-credentials --format process --profile ",
        Printable(settings.profile), "`"));
  }
  return Variable("AWS_WEB_IDENTITY_TOKEN_FILE").empty() ? Identity::kMachine
                                                         : Identity::kWebIdentity;
}

absl::Status Check(const Settings& settings) {
  static const auto& endpoint =
      *new std::regex(R"(https?://([\w.-]{1,253}|\[[\da-fA-F:]+\])(:\d{1,5})?)");
  // The error does not show the endpoint, since what is wrong with it may be a password.
  if (!settings.endpoint.empty() && !std::regex_match(settings.endpoint, endpoint)) {
    return absl::InvalidArgumentError(
        "the S3 endpoint (AWS_ENDPOINT_URL) must be http:// or https://, a host, and perhaps a "
        "port, with no user and no path");
  }
  if (!IsRegion(settings.region)) {
    return absl::InvalidArgumentError(Quoted(settings.region) + " is no name of a region");
  }
  if (settings.idle_timeout.count() <= 0 || settings.retry_timeout.count() < 0) {
    return absl::InvalidArgumentError("the timeouts of an S3 store must be positive");
  }
  return absl::OkStatus();
}

}  // namespace

bool IsRegion(const std::string& name) {
  return !name.empty() && std::ranges::all_of(name, [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_';
  });
}

absl::StatusOr<Settings> Resolve(const S3Options& options) {
  Settings settings{
      .profile = FirstOf(
          {options.profile, Variable("AWS_PROFILE"), Variable("AWS_DEFAULT_PROFILE"), "default"}),
      .config_file = TextOf(String(aws_get_config_file_path(Allocator(), nullptr)).get()),
      .credentials_file = TextOf(String(aws_get_credentials_file_path(Allocator(), nullptr)).get()),
      .idle_timeout = options.idle_timeout,
      .retry_timeout = options.retry_timeout};
  SK_RETURN_IF_ERROR(TakeKeys(options, settings));
  const Profile profile(settings);
  if (!profile.exists() && settings.profile != "default") {
    return absl::InvalidArgumentError(absl::StrCat("the AWS profile ", Quoted(settings.profile),
                                                   " is neither in ", Quoted(settings.config_file),
                                                   " nor in ", Quoted(settings.credentials_file)));
  }
  SK_ASSIGN_OR_RETURN(settings.identity, IdentityOf(options, settings, profile));
  const auto choose = [&](const std::string& variable, const std::string& of_profile) {
    return options.profile.empty() ? FirstOf({variable, of_profile})
                                   : FirstOf({of_profile, variable});
  };
  settings.endpoint =
      FirstOf({options.endpoint,
               choose(FirstOf({Variable("AWS_ENDPOINT_URL_S3"), Variable("AWS_ENDPOINT_URL")}),
                      FirstOf({profile.ForS3("endpoint_url"), profile.Get("endpoint_url")}))});
  if (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  settings.region =
      FirstOf({options.region,
               choose(FirstOf({Variable("AWS_REGION"), Variable("AWS_DEFAULT_REGION")}),
                      profile.Get("region")),
               "us-east-1"});
  const std::string style = profile.ForS3("addressing_style");
  settings.bucket_in_host = style == "virtual" || (style != "path" && settings.endpoint.empty());
  settings.ca_bundle = choose(Variable("AWS_CA_BUNDLE"), profile.Get("ca_bundle"));
  const std::string attempts = choose(Variable("AWS_MAX_ATTEMPTS"), profile.Get("max_attempts"));
  if (!attempts.empty() &&
      (!absl::SimpleAtoi(attempts, &settings.most_attempts) || settings.most_attempts < 1)) {
    return absl::InvalidArgumentError("AWS_MAX_ATTEMPTS must be a positive integer");
  }
  SK_RETURN_IF_ERROR(Check(settings));
  return settings;
}

}  // namespace shardkeep::s3
