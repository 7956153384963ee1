// Tells the host that route.comp has written its report. A barrier lies between the two, since nothing in a kernel can
// order its writes for the host.
#include "mailbox.glsl"

void main() {
    if (THREAD == 0) ToHostU32(arg_report).value = arg_ticket;
    memoryBarrierBuffer();
}
