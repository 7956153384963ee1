<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="frozen" tests="10" failures="0" skipped="5">
  <testcase classname="verdict" name="the run"><skipped message="Against the base: inconclusive. The base is the same binary as the head. Oracles judged the answers of every arm that ran (2)."/></testcase>
  <testcase classname="oracle" name="kv=f16: truth"><system-out>36 operations in every block, over 64 positions, are within 3% of their bounds; prompt logits: distance 0.000379 (bound 0.000997), rounding alone 0.000399, 0 wrong of 40 sure tokens in 40; decode logits: distance 0.000347 (bound 0.000832), rounding alone 0.000316, 0 wrong of 24 sure tokens in 24</system-out></testcase>
  <testcase classname="oracle" name="kv=q8_0: truth"><system-out>36 operations in every block, over 64 positions, are within 1% of their bounds; prompt logits: distance 0.0131 (bound 0.0250), rounding alone 0.0124, 0 wrong of 37 sure tokens in 40; decode logits: distance 0.0111 (bound 0.0215), rounding alone 0.0106, 0 wrong of 20 sure tokens in 24</system-out></testcase>
  <testcase classname="oracle" name="kv=f16: reference"><system-out>prompt: distance 0.000419 (bound 0.00200), llama.cpp 0.000500, 0 wrong of 12 sure tokens in 12; decode: distance 0.000421 (bound 0.00200), llama.cpp 0.000500, 0 wrong of 12 sure tokens in 12; our truth is 0.0000247 from llama.cpp's</system-out></testcase>
  <testcase classname="oracle" name="kv=f16: exact"><system-out>4 of 4 timed samples have the same tokens</system-out></testcase>
  <testcase classname="oracle" name="kv=q8_0: exact"><system-out>4 of 4 timed samples have the same tokens</system-out></testcase>
  <testcase classname="comparison" name="kv=f16: decode_tok_s"><skipped message="inconclusive +3.6% [-0.7%, +8.1%]"/></testcase>
  <testcase classname="comparison" name="kv=f16: prefill_tok_s"><skipped message="inconclusive -1.3% [-11.1%, +5.5%]"/></testcase>
  <testcase classname="comparison" name="kv=q8_0: decode_tok_s"><skipped message="inconclusive -0.2% [-6.9%, +31.4%]"/></testcase>
  <testcase classname="comparison" name="kv=q8_0: prefill_tok_s"><skipped message="inconclusive +3.1% [+0.8%, +6.2%]"/></testcase>
</testsuite>
