kvtier_library(kvtier_policy
  SOURCES benefit_policy.cc costs.cc decisions.cc history.cc lru_policy.cc policy.cc prefill_curve.cc
          ranking.cc resume_rates.cc reuse_model.cc routing.cc traits.cc write_budget.cc
          sizing/advice.cc sizing/hit_curve.cc sizing/reuse_sample.cc sizing/size_estimator.cc
  PUBLIC kvtier_base)
