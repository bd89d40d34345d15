// CUPTI's callback API. Kineto uses it to detach CUPTI, which is safe only as an API call returns.
#include <cupti_callbacks.h>

#include <set>
#include <utility>

#include "device.h"

namespace {

struct Subscriber {
  std::mutex mutex;
  CUpti_CallbackFunc function = nullptr;
  void* argument = nullptr;
  std::set<int> domains;
  std::set<std::pair<int, int>> calls;  // each with its domain
};

Subscriber& subscriber() { return sim::lasting<Subscriber>(); }

void call_back_at(CUpti_ApiCallbackSite site, sim::Call call) {
  auto domain = call.api == sim::Call::kDriver ? CUPTI_CB_DOMAIN_DRIVER_API : CUPTI_CB_DOMAIN_RUNTIME_API;
  std::unique_lock lock(subscriber().mutex);
  if (!subscriber().domains.contains(domain) && !subscriber().calls.contains({domain, call.id})) return;
  CUpti_CallbackFunc function = subscriber().function;
  void* argument = subscriber().argument;
  lock.unlock();  // the function may unsubscribe
  CUpti_CallbackData data{};
  data.callbackSite = site;
  function(argument, domain, call.id, &data);
}

int switch_member(auto& set, auto member, bool enable) {
  std::lock_guard lock(subscriber().mutex);
  if (!subscriber().function) return CUPTI_ERROR_INVALID_PARAMETER;
  if (enable) {
    set.insert(member);
  } else {
    set.erase(member);
  }
  return CUPTI_SUCCESS;
}

}  // namespace

void sim::call_back(Call call) {
  call_back_at(CUPTI_API_ENTER, call);
  call_back_at(CUPTI_API_EXIT, call);
}

void sim::unsubscribe() {
  std::lock_guard lock(subscriber().mutex);
  subscriber().function = nullptr;
  subscriber().domains.clear();
  subscriber().calls.clear();
}

EXPORT_DECLARED(cuptiSubscribe, void** handle, CUpti_CallbackFunc function, void* argument) {
  sim::log_call("cuptiSubscribe");
  if (sim::cupti_refuses()) return CUPTI_ERROR_NOT_INITIALIZED;
  std::lock_guard lock(subscriber().mutex);
  subscriber().function = function;
  subscriber().argument = argument;
  return sim::answer(handle, &subscriber());
}

EXPORT_DECLARED(cuptiUnsubscribe) {
  sim::unsubscribe();
  return CUPTI_SUCCESS;
}

EXPORT_DECLARED(cuptiEnableDomain, uint32_t enable, void* /*subscriber*/, int domain) {
  return switch_member(subscriber().domains, domain, enable);
}

EXPORT_DECLARED(cuptiEnableCallback, uint32_t enable, void* /*subscriber*/, int domain, int call) {
  return switch_member(subscriber().calls, std::pair(domain, call), enable);
}
