<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="sample" tests="6" failures="0" skipped="2">
  <testcase classname="verdict" name="the run"><system-out></system-out></testcase>
  <testcase classname="oracle" name="plain build=head: reference"><system-out>prompt: distance 0.00003, 0 wrong and 4 near ties in 96; decode: distance 0.00003, 0 wrong and 4 near ties in 96 (bound 0.005, margin 0.05)</system-out></testcase>
  <testcase classname="oracle" name="plain build=head: exact"><system-out>4 of 4 prompts match (44 tokens)</system-out></testcase>
  <testcase classname="oracle" name="plain build=head: exact"><system-out>3 of 3 prompts match (72 tokens); 2 of 2 timed samples have the same tokens</system-out></testcase>
  <testcase classname="comparison" name="plain build=head: decode_tok_s"><skipped message="inconclusive +32.8% [+11.1%, +58.7%]"/></testcase>
  <testcase classname="comparison" name="plain build=head: prefill_tok_s"><skipped message="inconclusive +13.4% [-28.2%, +79.1%]"/></testcase>
</testsuite>
